"""`deltaloom serve`: the HTTP server."""

from contextlib import ExitStack
from typing import Annotated

import typer

from deltaloom.cli.arguments import Model, with_option_groups
from deltaloom.cli.loading import load_model
from deltaloom.cli.terminal import note
from deltaloom.errors import OptionError
from deltaloom.options import KEY_VARIABLE, EngineOptions


@with_option_groups
def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, metavar="KEY", help="What clients must send to be served.")
    ] = None,
    no_api_key: Annotated[bool, typer.Option("--no-api-key", help="Serve other machines without a key.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also answer to this host name. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let web pages of this origin call the server. Repeatable.")
    ] = None,
    keep_alive: Annotated[
        float, typer.Option(min=0.01, max=3600, metavar="SECONDS", help="The longest silence in a stream.")
    ] = 2,
    drain: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM or Ctrl-C.")
    ] = 60,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Run N engines on Ray Serve. Engine options are for each."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Put the replicas on this Ray cluster. Default: a local Ray."),
    ] = None,
    engine: EngineOptions,
) -> None:
    """Serve the OpenAI and Anthropic APIs over HTTP."""
    from deltaloom.server.listening import bind, is_loopback, serve_until_stopped, url_of

    if ray_address is not None and not replicas:
        raise OptionError("--ray-address needs --replicas, to say how many engines to run there")
    with bind(host, port) as listener, ExitStack() as stack:
        from deltaloom.server.access import access_for
        from deltaloom.server.app import create_app
        from deltaloom.server.served import Served, check_model, warm_up
        from deltaloom.server.visits import show_log

        hosts, exposed, url = [host, *(allow_host or ())], not is_loopback(listener), url_of(listener)
        access = access_for(api_key, hosts, allow_origin or (), exposed=exposed, keyless=no_api_key)
        show_log()
        if replicas:
            from deltaloom.fleet.launch import launch

            app, served = stack.enter_context(launch(model, engine, replicas, ray_address, access, keep_alive, url))
        else:
            llm = stack.enter_context(load_model(model, engine, check_model))
            warm_up(llm)
            app, served = create_app(llm, access, keep_alive), Served.of(llm)
        serve_until_stopped(app, listener, drain, lambda: note(served.banner(url, replicas)))
