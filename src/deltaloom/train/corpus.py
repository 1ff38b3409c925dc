"""All the samples of a data file, in flat arrays: five bytes a token."""

import hashlib
import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.errors import DataError, RequestError
from deltaloom.options.text import ranges_text
from deltaloom.progress import Progress, silent
from deltaloom.train.encoding import SampleEncoder
from deltaloom.train.forms import parse
from deltaloom.train.learner import Sample
from deltaloom.train.records import read_records

_log = logging.getLogger(__name__)

_MOST_EXPLAINED = 50  # Further bad records are only listed.


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]
    bounds: NDArray[np.int64]  # Sample i has the tokens from bounds[i] to bounds[i + 1].
    records: NDArray[np.int64]  # Each sample's record. The good ones are counted from 0.
    lines: NDArray[np.int64]  # Each record's line.

    def __getitem__(self, index: int) -> Sample:
        span = slice(*self.bounds[index : index + 2])
        return Sample(self.tokens[span], self.scored[span])

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.bounds)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def digest(self) -> str:
        """The same for two files that train alike, whatever their form or layout."""
        digest = hashlib.sha256()
        for values in self.tokens, self.scored, self.bounds, self.records:
            digest.update(values.data)
        return digest.hexdigest()


@dataclass(frozen=True)
class _Fault:
    line: int
    number: int
    problem: str


def read_corpus(
    path: Path, encoder: SampleEncoder, *, raw: bool = False, skip_bad: bool = False, progress: Progress = silent
) -> Corpus:
    """Raises one `DataError` that names every bad record or, with `skip_bad`, logs them."""
    tokens, scored, bounds, records, lines = array("i"), bytearray(), array("q", [0]), array("q"), array("q")
    faults, one_line = [], True
    for record in read_records(path, progress):
        one_line = record.number > 1 and record.line == 1
        try:
            if record.fault:
                raise DataError(record.fault)
            samples = encoder.encode(parse(record.value, raw=raw))
        except (DataError, RequestError) as error:
            faults.append(_Fault(record.line, record.number, str(error)))
            continue
        for sample in samples:
            tokens.frombytes(sample.tokens.tobytes())
            scored += sample.scored.tobytes()
            bounds.append(len(tokens))
            records.append(len(lines))
        lines.append(record.line)
    if faults:
        report = f"{path} has {len(faults):,} bad of {len(faults) + len(lines):,} records:\n{_list(faults, one_line)}"
        if not (skip_bad and lines):
            raise DataError(report + ("\nFix them, or leave them out with --skip-bad." if lines else ""))
        _log.warning("%s\nThey are left out.", report)
    if not lines:
        raise DataError(f"{path} has no records")
    if encoder.cuts:
        _log.warning("%s: records that were longer than the context, and were cut: %s", path, f"{encoder.cuts:,}")
    indices = (np.frombuffer(values, np.int64) for values in (bounds, records, lines))
    return Corpus(np.frombuffer(tokens, np.int32), np.frombuffer(scored, np.bool_), *indices)


def _list(faults: Sequence[_Fault], one_line: bool) -> str:
    """An array on one line needs its records counted."""
    unit = "line 1, record" if one_line else "line"
    numbers = [fault.number if one_line else fault.line for fault in faults]
    told = [f"  {unit} {at}: {fault.problem}" for at, fault in zip(numbers, faults[:_MOST_EXPLAINED], strict=False)]
    if rest := ranges_text(numbers[len(told) :]):
        told.append(f"  and at {unit} {rest}")
    return "\n".join(told)
