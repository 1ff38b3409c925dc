"""`deltaloom serve`: the HTTP server."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from deltaloom.cli.arguments import Model, with_option_groups
from deltaloom.cli.loading import load_model
from deltaloom.cli.terminal import note
from deltaloom.errors import OptionError, RequestError
from deltaloom.options import EngineOptions, size_text

if TYPE_CHECKING:
    from deltaloom.llm import LLM

KEY_VARIABLE = "DELTALOOM_API_KEY"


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
    engine: EngineOptions,
) -> None:
    """Serve the OpenAI and Anthropic APIs over HTTP."""
    import logging

    from deltaloom.server.listening import bind, is_loopback, serve_until_stopped, url_of

    if api_key is not None and (not api_key or not api_key.isascii() or api_key != api_key.strip()):
        raise OptionError("the API key must be ASCII text, with no space around it")
    with bind(host, port) as listener:
        exposed = not is_loopback(listener)
        if exposed and not (api_key or no_api_key):
            raise OptionError(f"other machines can reach {host}; set --api-key or {KEY_VARIABLE}, or pass --no-api-key")
        from deltaloom.server.access import Access
        from deltaloom.server.app import create_app

        # Other machines use names that are not known here, and a page that borrows one still lacks the key.
        hosts = ["*"] if exposed and api_key else [name.lower() for name in [host, *(allow_host or ())]]
        access = Access(api_key, hosts, [origin.lower().rstrip("/") for origin in allow_origin or ()])
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("deltaloom.server").setLevel(logging.INFO)
        with load_model(model, engine, _check) as llm:
            with suppress(RequestError):  # A model's first grammar would hold up every stream for a second.
                llm.prepare([0], regex="a")
            sizes = f"context: {llm.context:,} tokens | slots: {llm.slots} | memory: {size_text(llm.memory_bytes)}"
            banner = f"Serving {llm.name} at {url_of(listener)} | {sizes}"
            if llm.adapters:
                banner += f"\nA request gets an adapter by giving its name as the model: {', '.join(llm.adapters)}"
            serve_until_stopped(create_app(llm, access, keep_alive), listener, drain, lambda: note(banner))


def _check(llm: "LLM") -> None:
    """A template that is not Jinja stops the start. A model with none can still serve completions."""
    if llm.name in llm.adapters:
        raise OptionError(f"an adapter cannot be served under the model's own name, {llm.name}; name it with NAME=DIR")
    with suppress(RequestError):
        llm.chat_tokens([{"role": "user", "content": "?"}])
