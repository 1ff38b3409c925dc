"""Arguments that commands share. A group of `deltaloom.options` becomes flags, so each option is defined once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any, cast, get_origin, is_typeddict

import typer

from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions
from deltaloom.options.checks import check_options, describe

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, a safetensors folder, a hub name (owner/repo, owner/repo:Q4_K_M), or demo."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


def checked(engine: EngineOptions) -> EngineOptions:
    """For a command that reads the options itself, and does not leave them to `LLM`."""
    return cast(EngineOptions, check_options(EngineOptions, engine, OptionError))


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each parameter such as `engine: EngineOptions` into that group's flags, and passes it those given."""
    parameters = inspect.signature(command).parameters.values()
    groups = {parameter.name: _flags(parameter.annotation) for parameter in parameters if _is_group(parameter)}

    @wraps(command)
    def wrapper(**values: Any) -> None:
        for name, flags in groups.items():
            values[name] = {flag.name: value for flag in flags if (value := values.pop(flag.name)) is not None}
        command(**values)

    expanded = [flag for parameter in parameters for flag in groups.get(parameter.name, [parameter])]
    wrapper.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return wrapper


def _is_group(parameter: inspect.Parameter) -> bool:
    return is_typeddict(parameter.annotation)


def _flags(group: type) -> list[inspect.Parameter]:
    flags = []
    for name, (kind, option) in describe(group).items():
        if get_origin(kind) is Mapping:  # It has no natural spelling as a flag.
            continue
        kind, metavar = (list[str], "TEXT") if get_origin(kind) is Sequence else (kind, None)
        flag = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar, help=option.help)
        annotation: Any = Annotated[kind | None, flag]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return flags
