"""Checks the values given for a group of options against its definitions."""

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from deltaloom.errors import DeltaloomError
from deltaloom.options import LARGEST_BIAS, Option

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?) ?(?:([KMGT])(?:i?B)?|B?)", re.ASCII | re.IGNORECASE)


@cache
def describe(group: type) -> dict[str, tuple[Any, Option]]:
    """Each option of a group by name: the first type that it takes, and its description."""
    hints = {name: get_args(hint) for name, hint in get_type_hints(group, include_extras=True).items()}
    return {name: (get_args(union)[0], option) for name, (union, option) in hints.items()}


def check_options(group: type, values: Mapping[str, Any], error: type[DeltaloomError]) -> dict[str, Any]:
    """The values that are set, as plain Python types. Raises `error` for one that is unknown or cannot be used."""
    options = describe(group)
    if unknown := values.keys() - options.keys():
        raise error(f"there is no option {min(unknown)}; the options are {', '.join(options)}")
    checked = {}
    for name, value in values.items():
        if value is not None:
            try:
                checked[name] = _convert(value, *options[name])
            except ValueError as wanted:
                raise error(f"{name} must be {wanted}, not {reprlib.repr(value)}") from None
    return checked


def _convert(value: Any, kind: Any, option: Option) -> Any:
    origin = get_origin(kind)
    if option.nested:
        return value
    if option.size:
        return _size(value)
    if option.words:
        return _word_or_number(value, option)
    if kind in (int, float):
        return _number(value, kind, option.low, option.high)
    if origin is Literal:
        _require(isinstance(value, str) and value in get_args(kind), f"one of {', '.join(get_args(kind))}")
    elif kind is bool:
        _require(isinstance(value, bool), "True or False")
    elif kind is str:
        _require(isinstance(value, str), "a string")
    elif kind is Path:
        _require(isinstance(value, str | os.PathLike), "a path")
        return Path(value)
    elif origin is Sequence:
        texts = list(value) if isinstance(value, list | tuple) else [value]
        _require(all(isinstance(text, str) and text for text in texts), "one or more strings, none of them empty")
        return texts
    elif origin is Mapping:
        _require(isinstance(value, Mapping), "a mapping")
        try:
            return {_number(key, int, 0): _number(x, float, -LARGEST_BIAS, LARGEST_BIAS) for key, x in value.items()}
        except ValueError:
            raise ValueError(f"a mapping of token ids to numbers from {-LARGEST_BIAS} to {LARGEST_BIAS}") from None
    return value


def _number(value: Any, kind: type, low: float | None, high: float | None = None) -> Any:
    bounds = "" if low is None else f" of at least {low}" if high is None else f" from {low} to {high}"
    wanted = ("an integer" if kind is int else "a number") + bounds
    _require(isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool), wanted)
    _require((low is None or value >= low) and (high is None or value <= high), wanted)  # NaN fails both.
    return kind(value)


def _word_or_number(value: Any, option: Option) -> Any:
    if isinstance(value, str) and value in option.words:
        return value
    try:
        return _number(int(value) if isinstance(value, str) else value, int, option.low, option.high)
    except ValueError:
        raise ValueError(f"{', '.join(option.words)} or an integer from {option.low} to {option.high}") from None


def _size(value: Any) -> int:
    """Every unit is a power of 1024, however it is spelt."""
    if isinstance(value, str) and (parts := _SIZE.fullmatch(value.strip())):
        value = int(float(parts[1]) * 1024 ** " KMGT".index((parts[2] or " ").upper()))
    _require(
        isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0, "a size such as 512M or 6G"
    )
    return int(value)


def _require(holds: object, wanted: str) -> None:
    if not holds:
        raise ValueError(wanted)
