"""What Ray Serve is asked to run: the replicas and, for a Serve config, a front before them."""

import os
from collections.abc import Mapping
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from starlette.types import ASGIApp

from deltaloom.errors import OptionError
from deltaloom.fleet.cluster import listen_on_own_address
from deltaloom.fleet.front import create_front
from deltaloom.fleet.replica import Replica
from deltaloom.options import KEY_VARIABLE, EngineOptions
from deltaloom.options.checks import check_options
from deltaloom.server.access import access_for
from deltaloom.server.visits import show_log

LOGGING = {"log_level": "WARNING", "enable_access_log": False}  # The app logs each request itself.
NO_LIMIT = 1 << 20  # Ray would queue what is past its limit. The app has a queue of its own, and refuses.


class Config(BaseModel):
    """The `args` of a Serve config. They are named as the flags of `deltaloom serve`."""

    model_config = ConfigDict(extra="forbid")

    model: str
    replicas: int = Field(ge=1)
    engine: dict[str, Any] = {}
    keep_alive: float = Field(2, ge=0.01, le=3600)
    no_api_key: bool = False
    allow_host: list[str] = []
    allow_origin: list[str] = []


class Ingress:
    """The front, behind Ray's HTTP proxy. The key comes from its node's environment, so no config holds it."""

    async def __init__(self, handle: Any, config: Config) -> None:  # type: ignore[misc]  # Serve awaits it.
        listen_on_own_address()
        show_log()
        key = os.environ.get(KEY_VARIABLE)
        access = access_for(key, config.allow_host, config.allow_origin, exposed=True, keyless=config.no_api_key)
        served = await handle.served.remote()
        self._app = create_front(handle, served.context, config.replicas, access)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def build(args: Mapping[str, Any]) -> Any:
    """The `import_path` of a Serve config."""
    config = Config.model_validate(args)
    options = cast(EngineOptions, check_options(EngineOptions, config.engine, OptionError))
    replicas = bind_replicas(config.model, options, config.replicas, config.keep_alive, reserve=True)
    settings = {"max_ongoing_requests": NO_LIMIT, "ray_actor_options": {"num_cpus": 0}, "logging_config": LOGGING}
    return serve.deployment(serve.ingress()(Ingress), **settings).bind(replicas, config)


def bind_replicas(model: str, options: EngineOptions, replicas: int, keep_alive: float, *, reserve: bool) -> Any:
    """With `reserve`, Ray sets aside their threads and memory. Where either is a default, each takes a whole node."""
    placement: dict[str, Any] = {"ray_actor_options": {"num_cpus": 0}}
    if reserve:
        threads, memory = options.get("threads"), options.get("memory")
        placement = {"ray_actor_options": {"num_cpus": threads or 1, "memory": memory or 0}}
        if not (threads and memory):
            placement["max_replicas_per_node"] = 1
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        request_router_config={"request_router_class": "deltaloom.fleet.router:ConversationRouter"},
        max_ongoing_requests=NO_LIMIT,
        max_constructor_retry_count=1,  # A model that does not load would not load the next time.
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=50,  # `serve.delete` fails after 60.
        logging_config=LOGGING,
        **placement,
    )
    return deployment.bind(model, options, keep_alive)
