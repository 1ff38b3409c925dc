"""Starts or joins Ray, with all that it would report, probe or expose turned off. This is read against Ray 2.61."""

import logging
import os
import re
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import psutil

from deltaloom.errors import OptionError
from deltaloom.machine import children_outlast_sigterm

OBJECT_STORE_BYTES = 256 << 20  # Only large bodies pass through it. Ray would take 30% of the machine.

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this makes a new node's address loopback. Ray would learn one by connecting towards a public DNS.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, it would copy this folder and install packages again.
    "RAY_DEDUP_LOGS": "0",  # It would merge the lines of different requests.
    "RAY_COLOR_PREFIX": "0",
}
# For a local Ray, whose idle work at its own rates takes a tenth of a core from the engines.
_SLOW_TIMERS = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5", "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000"}
_SYSTEM = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,  # They are for the dashboard.
    "raylet_report_resources_period_milliseconds": 1000,
    "memory_monitor_refresh_ms": 0,  # It would kill a replica whenever any program filled 95% of the machine.
    "worker_niceness": 0,  # At Ray's 15, any other program would starve the replicas.
}


def check_ray(address: str | None) -> None:
    if not find_spec("ray"):
        raise OptionError('--replicas needs Ray Serve; install the ray extra; in a clone: pip install ".[ray]"')
    if address is not None and not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
        raise OptionError(f"--ray-address must be the HOST:PORT of a Ray cluster's head, or auto, not {address!r}")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to a Ray of our own, which ends with this."""
    assert "ray" not in sys.modules, "Ray reads its settings on import"
    os.environ.update(_QUIET)
    if address is None:  # The token lets anyone run code as this user, and Ray would keep its own in a file.
        os.environ.update(_SLOW_TIMERS, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray.serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        if address is None:
            _start()
        else:
            _join(address)
        # Ray's handler prints a stack, and aborts if ending takes more than three seconds.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield
    finally:
        processes = psutil.Process().children(recursive=True) if address is None else []
        ray.shutdown()
        for process in processes:  # Its agents can outlive it by a minute.
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def controller_errors_hidden() -> Iterator[None]:
    """Serve's controller prints tracebacks for each replica that does not start. What its log warns of still shows.

    After an exception they stay hidden, since its log arrives late.
    """
    from ray._private.ray_logging import global_worker_stdstream_dispatcher as logs

    def emit(batch: dict[str, Any]) -> None:
        if batch.get("actor_name") == "ServeController":
            batch["lines"] = [line for line in batch["lines"] if line.startswith("WARNING")]
        show(batch)

    show, logs.emit = logs.emit, emit
    yield
    logs.emit = show


def listen_on_own_address() -> None:
    """For a replica's constructor. After it, Serve opens a gRPC port on every interface, and has no option for that."""
    from ray._common.network_utils import build_address
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, build_address(get_node_ip_address(), 0))


def _start() -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and usage statistics both off, the dashboard's process still starts, and asks three clouds'
    # metadata addresses where it is. No option stops that. The monitor is the autoscaler, which has nothing to do.
    with patch.object(Node, "start_api_server"), patch.object(Node, "start_monitor"), children_outlast_sigterm():
        ray.init(
            "local",
            num_cpus=0,  # Ray would start an idle process for each. Local replicas reserve none.
            num_gpus=0,
            resources={"TPU": 0},  # It would ask Google's metadata server about one that it found.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level="warning",
            _system_config=dict(_SYSTEM),
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level="warning")
    except (ConnectionError, RuntimeError) as error:  # The former includes a wrong token, and the latter is no node.
        raise OptionError(f"cannot join Ray at {address}, of which this machine must be a node: {error}") from None
