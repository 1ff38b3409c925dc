"""A data file to its JSON values, each with the line that it starts on."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from deltaloom.errors import DataError
from deltaloom.progress import Progress, silent

_BLANKS = re.compile(r"\s*")
_LINE = re.compile(r"\S.*")
_SPANS_LINES = re.compile(r"\s*(?:\[|\{[ \t]*\n)")  # An array, or indented objects as `jq` prints them.


@dataclass(frozen=True)
class Record:
    """`number` counts records from 1. `fault` says why there is no value."""

    line: int
    number: int
    value: object
    fault: str = ""


def read_records(path: Path, progress: Progress = silent) -> Iterator[Record]:
    """JSON Lines or a JSON array, whatever the file's name. Broken JSON ends an array: its next record is unknown."""
    text = _read_text(path)
    values = _values(text) if _SPANS_LINES.match(text) else _lines(text)
    line, counted = 1, 0
    for number, (at, value, fault) in enumerate(values, 1):
        line, counted = line + text.count("\n", counted, at), at
        if number % 256 == 0:
            progress("Reading the data", at, len(text))
        yield Record(line, number, value, fault)
    progress("Reading the data", 1, 1)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}: line {line} is not UTF-8 text. Save the data as JSON, in UTF-8.") from None


def _lines(text: str) -> Iterator[tuple[int, object, str]]:
    """Each line's offset, and its value or else its fault."""
    for line in _LINE.finditer(text):
        try:
            yield line.start(), json.loads(line[0].rstrip().removesuffix(",")), ""
        except (ValueError, RecursionError) as error:
            yield line.start(), None, _not_json(error)


def _values(text: str) -> Iterator[tuple[int, object, str]]:
    """The same for an array's items, or for values that follow each other."""

    def skip(at: int) -> int:
        return blanks.end() if (blanks := _BLANKS.match(text, at)) else at

    decoder, at = json.JSONDecoder(), skip(0)
    if in_array := text.startswith("[", at):
        at = skip(at + 1)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            value, end = decoder.raw_decode(text, at)
            yield at, value, ""
            at = skip(end)
            if text.startswith(",", at):
                at = skip(at + 1)
            elif in_array and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_array and (at := skip(at + 1)) < len(text):
            raise json.JSONDecodeError("More data after the array", text, at)
    except (ValueError, RecursionError) as error:
        yield getattr(error, "pos", at), None, f"{_not_json(error)}, so the rest of the file cannot be read"


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "its JSON is nested too deeply, or has a huge number"
