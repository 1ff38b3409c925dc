"""Runs the app under uvicorn, in a process that is there for nothing else."""

import gc
import signal
import socket
import sys
from collections.abc import Callable
from ipaddress import ip_address

import uvicorn
from starlette.types import ASGIApp

from deltaloom.engine.budget import MOST_CONNECTIONS
from deltaloom.errors import OptionError
from deltaloom.machine import allow_open_files, allow_restart
from deltaloom.server.connections import Connection

IDLE_SECONDS = 75  # Longer than clients keep an idle connection, so that they never send on one that is closing.

# Requests leave no cycles, so the garbage collector need not run as they come and go. At Python's own threshold it
# walks every waiting request, and with 200 of them stops all streams for 20 to 70 ms every two seconds.
YOUNG_OBJECTS = 20_000


def bind(host: str, port: int) -> socket.socket:
    """Takes the address, and refuses connections until it is served."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {host!r}: {error}; check --host") from None
    try:
        allow_restart(listener)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OptionError(f"cannot listen on {host} port {port}: {error.strerror}; change --port or --host") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_until_stopped(app: ASGIApp, listener: socket.socket, drain_seconds: int, ready: Callable[[], object]) -> None:
    """On SIGTERM or Ctrl-C, takes no new request, gives those in flight `drain_seconds`, and returns."""
    server = http_server(app, drain_seconds)
    for number in signal.SIGTERM, signal.SIGINT:  # uvicorn raises it again when done, before the model is closed.
        signal.signal(number, server.handle_exit)
    tune_interpreter()
    allow_open_files(2 * MOST_CONNECTIONS + server.config.backlog)  # Or a crowd would leave the cache folder none.
    listener.listen(server.config.backlog)
    ready()
    server.run([listener])


def http_server(app: ASGIApp, drain_seconds: int) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def tune_interpreter() -> None:
    """For a process that has loaded all it needs, and from now on only serves."""
    sys.setswitchinterval(0.0005)  # While a long prompt is tokenised, each step and each write waits this for the GIL.
    gc.freeze()  # A full collection would walk every imported object, and hold up a step for tens of milliseconds.
    gc.set_threshold(YOUNG_OBJECTS)
