"""Runs a fleet for as long as `deltaloom serve --replicas` does."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from starlette.types import ASGIApp

from deltaloom.engine.sizing import SAFE_SHARE, fit
from deltaloom.errors import DeltaloomError, OptionError
from deltaloom.fleet.cluster import check_ray, connected, controller_errors_hidden
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.machine import free_memory, usable_cores
from deltaloom.options import EngineOptions
from deltaloom.options.checks import check_options
from deltaloom.options.text import size_text
from deltaloom.server.access import Access
from deltaloom.server.served import Served

# Resident beyond the engines' own figures: in Ray's processes and the front, and for Ray inside each replica.
RAY_BYTES, RAY_REPLICA_BYTES = 1 << 30, 128 << 20


@contextmanager
def launch(
    model: str, given: EngineOptions, replicas: int, address: str | None, access: Access, keep_alive: float, url: str
) -> Iterator[tuple[ASGIApp, Served]]:
    """Gives the front, for the caller to serve at `url`, once every replica is ready."""
    check_ray(address)
    options = cast(EngineOptions, check_options(EngineOptions, given, OptionError))
    if address is None:
        options = local_share(options, replicas, usable_cores(), free_memory())
        source = open_checkpoint(model, quant=options.get("quant"), mtp=options.get("mtp"))  # One download for all.
        fit(source.spec, source.tensors, options)  # Refuses most mistakes before Ray is started.
        del source
    # On a cluster, a server that was killed leaves its replicas behind. Its successor takes them over by this name.
    name = re.sub(r"\W+", "-", f"deltaloom {socket.gethostname()} {url.rpartition(':')[2]}")
    with connected(address):
        from ray import serve

        from deltaloom.fleet.deployment import LOGGING, bind_replicas
        from deltaloom.fleet.front import create_front

        with controller_errors_hidden():
            serve.start(proxy_location="Disabled", logging_config=LOGGING)
            handle = _deploy(bind_replicas(model, options, replicas, keep_alive, reserve=address is not None), name)
        try:
            served = handle.served.remote().result()
            yield create_front(handle, served.context, replicas, access), served
        finally:
            serve.delete(name)  # Each replica finishes writing the cache folder.


def local_share(options: EngineOptions, replicas: int, cores: int, free_bytes: int) -> EngineOptions:
    """The checked `options` for each of the replicas on one machine, whose defaults would each take all of it."""
    room = max((free_bytes - RAY_BYTES) // replicas - RAY_REPLICA_BYTES, 0)
    memory = int(options.get("memory") or room * SAFE_SHARE)
    if not 0 < memory <= room:
        raise OptionError(
            f"beside Ray, this machine has {size_text(room, up=False)} free for each of {replicas} replicas; "
            "lower --replicas or --memory, which is for each"
        )
    share: EngineOptions = {"threads": options.get("threads") or max(cores // replicas, 1), "memory": memory}
    if replicas > 1 and options.get("device") in (None, "auto"):
        share["device"] = "cpu"  # The first would fill a GPU, and the rest would answer with the CPU's bits.
    return options | share


def _deploy(application: Any, name: str) -> Any:
    """Its handle, once every replica is ready."""
    from ray import serve

    try:
        return serve.run(application, name=name, route_prefix=None)
    except BaseException as error:
        status = serve.status().applications.get(name)
        serve.delete(name, _blocking=False)  # A replica that is loading, or waits for room, is slow to end.
        serve.status()  # Its answer shows that the controller has been told.
        if not isinstance(error, RuntimeError):
            raise
        report = "".join(deployment.message for deployment in status.deployments.values()) if status else ""
        raise DeltaloomError(f"a replica did not start: {_cause(report or str(error))}") from None


def _cause(report: str) -> str:
    """Serve keeps a traceback. If it ends in one of our own errors, the message is all that is needed."""
    return re.split(r"^deltaloom\.errors\.\w+: ", report, flags=re.MULTILINE)[-1].strip()
