"""A profile in the Trace Event Format, which Perfetto opens: a track for each thread, and one for the steps."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TextIO

import numpy as np

from deltaloom.backends.timeline import CLAIMING, PYTHON
from deltaloom.report.sections import OVERHEADS, Section
from deltaloom.report.work import Work

Event = dict[str, Any]

BRIEF_CLAIM = 2000  # Nanoseconds. Shorter ones would double the file, and are left as gaps.


def write_trace(sections: Sequence[Section], file: TextIO) -> None:
    tracks = ["steps", *(track.name for track in sections[0].timeline.tracks)]
    names = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "deltaloom"}}]
    names += [
        {"ph": "M", "pid": 1, "tid": tid, "name": "thread_name", "args": {"name": name}}
        for tid, name in enumerate(tracks, 1)
    ]
    file.write('{"traceEvents": [\n' + ",\n".join(map(json.dumps, names)))
    for event in _events(sections):
        file.write(",\n" + json.dumps(event, separators=(",", ":")))
    file.write("\n]}\n")


def _events(sections: Sequence[Section]) -> Iterator[Event]:
    """Timelines follow each other at once, without the loading between them."""
    elapsed = 0
    for _, group in groupby(sections, lambda section: id(section.timeline)):
        parts = list(group)
        bounds = parts[0].timeline.bounds().tolist()
        shift = elapsed - bounds[parts[0].runs[0]][0]
        for tid, name, start, end, details in (piece for part in parts for piece in _slices(part)):
            times = {"ts": (start + shift) / 1000, "dur": (end - start) / 1000}
            yield {"ph": "X", "pid": 1, "tid": tid, "name": name, **times, "args": details}
        elapsed = bounds[-1][1] + shift


def _slices(section: Section) -> Iterator[tuple[int, str, int, int, Event]]:
    """Each one's track, name, start, end and details."""
    timeline = section.timeline
    bounds, work = timeline.bounds().tolist(), Work(timeline.footprint, timeline.plan)
    for run in section.runs:
        (extent, steps), (start, end) = timeline.runs[run], bounds[run]
        if run != section.runs[0]:
            yield 1, OVERHEADS[PYTHON], bounds[run - 1][1], start, {}
        yield 1, section.name if extent.phase == "model" else extent.phase, start, end, extent.sizes()
        labels = [done.kernel.label if (done := work(step, extent)) else step.kernel.name for step in steps]
        for tid, (_, times, doing) in enumerate(timeline.tracks, 2):
            first, last = max(times.searchsorted(start, "right") - 1, 0), times.searchsorted(end)
            edges = np.clip(times[first : last + 1], start, end).tolist()
            for code, began, ended in zip(doing[first:last].tolist(), edges, edges[1:], strict=False):
                if code >= 0:
                    yield tid, labels[code], began, ended, {"layer": steps[code].layer}
                elif code != CLAIMING or ended - began > BRIEF_CLAIM:
                    yield tid, OVERHEADS[code], began, ended, {}
