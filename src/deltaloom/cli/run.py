"""`deltaloom run`: one answer, or a chat."""

import io
import json
import sys
from collections.abc import Generator, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, cast

import typer

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.chat import Turns, converse
from deltaloom.cli.loading import load_model
from deltaloom.cli.terminal import AnswerPrinter, note, speed_line
from deltaloom.errors import OptionError, RequestError
from deltaloom.options import EngineOptions, GenerationOptions, Settings, ThinkingOptions
from deltaloom.options.checks import check_options

if TYPE_CHECKING:
    from deltaloom.chat.reply import Piece
    from deltaloom.llm import LLM

DEMO_NOTE = (
    "demo is a toy model of 5M parameters. It knows little but: Hello | Count to 7. | Repeat: red fox key | "
    "Tell me a story about a fox."
)


@with_option_groups
def run(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Without it, read a pipe or open a chat.")
    ] = None,
    *,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    think: Annotated[
        bool | None, typer.Option("--think/--no-think", help="Reason before answering. Default: the template's choice.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    as_json: AsJson = False,
    thinking: ThinkingOptions,
    generation: GenerationOptions,
    engine: EngineOptions,
) -> None:
    """Answer a prompt, or chat.

    Sampling settings that are not given are the model's own.
    """
    settings = cast(Settings, {**generation, **thinking, "think": think})
    check_options(Settings, settings, RequestError)  # Before a load that may take minutes.
    if raw and (system is not None or think is not None or thinking):
        raise OptionError("--raw uses no chat template, so it cannot go with --system or the options for thinking")
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _read_pipe() if sys.stdin else ""
    if prompt is None and as_json:
        raise OptionError("--json needs a prompt, as an argument or through a pipe")
    if prompt == "":
        raise RequestError("the prompt is empty")
    opening = [] if system is None else [{"role": "system", "content": system}]

    defaults = EngineOptions(slots=1)
    if prompt is not None and not engine.get("cache_dir"):
        defaults["snapshots"] = 0  # No later request could use them.

    def check(llm: "LLM") -> None:
        text = prompt or "?"  # For a chat, this tries the template, the system message and the grammar.
        messages = [*opening, {"role": "user", "content": text}]
        llm.check_prompt(text if raw else messages, **settings)

    with load_model(model, defaults | engine, check) as llm:

        def answer(turns: Turns) -> Generator["Piece", None, None]:
            return llm.stream(turns[-1]["content"] if raw else [*opening, *turns], **settings)

        if prompt is None:
            note(f"{llm.name} | context: {llm.context:,} tokens | threads: {llm.threads}")
        if model == "demo":
            note(DEMO_NOTE)
        if prompt is None:
            converse(answer)
        else:
            show = _print_json if as_json else _print_answer
            show(answer([{"role": "user", "content": prompt}]))


def _print_json(pieces: Iterable["Piece"]) -> None:
    *_, last = pieces
    assert last.reply
    print(json.dumps(asdict(last.reply)), flush=True)


def _print_answer(pieces: Iterable["Piece"]) -> None:
    reply = AnswerPrinter().show(pieces)
    if sys.stderr.isatty():
        note(speed_line(reply))
    elif reply.reasoning and not reply.text:  # Otherwise nothing at all would be shown.
        note("The output ended while the model was reasoning, so there is no answer. Try --no-think.")


def _read_pipe() -> str:
    """The text as it would be typed: without a BOM, Windows' line ends, or the newline that `echo` and editors add."""
    try:
        return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise RequestError(f"the piped prompt is not UTF-8 text: {error}") from None
