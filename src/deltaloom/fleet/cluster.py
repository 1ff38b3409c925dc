"""Starts or joins Ray, with all that it would report, probe or expose turned off. This is read against Ray 2.61."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

from deltaloom.errors import OptionError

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
    "worker_niceness": 0,  # At Ray's 15, any other program would starve the replicas.
}


def check_ray(address: str | None) -> None:
    if not find_spec("ray"):
        raise OptionError("--replicas needs Ray Serve; install deltaloom with its ray extra: pip install '.[ray]'")
    if address is not None and not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
        raise OptionError(f"--ray-address must be the HOST:PORT of a Ray cluster's head, or auto, not {address!r}")


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to a Ray of our own, which ends with this. Ray must not be imported yet."""
    os.environ.update(_QUIET)  # It reads them on import.
    if address is None:  # Whoever can call Ray can run code as this user, and other users can reach loopback.
        os.environ.update(_SLOW_TIMERS, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray.serve

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        if address is None:
            _start()
        else:
            _join(address)
        yield
    finally:
        ray.shutdown()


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
    with patch.object(Node, "start_api_server"), patch.object(Node, "start_monitor"):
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
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise OptionError(f"cannot join Ray at {address}, of which this machine must be a node: {error}") from None
