"""Encodes dispatches as compute passes: all in one or, to time them, each in its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deltaloom.errors import DeviceError

MOST_QUERIES = 4096  # WebGPU's limit on a set.

_Dispatches = Sequence[tuple[Any, Any, tuple[int, ...]]]


class Queries(NamedTuple):
    """Timestamps, and the two buffers that they pass through to be fetched."""

    query_set: Any
    resolved: Any
    readable: Any
    period: float  # Nanoseconds in a tick.


def encode(encoder: Any, dispatches: _Dispatches, queries: Queries | None) -> None:
    """With `queries`, their `readable` gets the start and the end of each dispatch."""
    if not queries:
        if dispatches:
            _fill(encoder.begin_compute_pass(), dispatches)
        return
    if (count := 2 * len(dispatches)) > MOST_QUERIES:
        raise DeviceError(f"a step of {len(dispatches)} dispatches cannot be timed; the most is {MOST_QUERIES // 2}")
    for index, dispatch in enumerate(dispatches):
        ends = {"beginning_of_pass_write_index": 2 * index, "end_of_pass_write_index": 2 * index + 1}
        _fill(encoder.begin_compute_pass(timestamp_writes={"query_set": queries.query_set, **ends}), [dispatch])
    encoder.resolve_query_set(queries.query_set, 0, count, queries.resolved, 0)
    encoder.copy_buffer_to_buffer(queries.resolved, 0, queries.readable, 0, 8 * count)


def _fill(compute: Any, dispatches: _Dispatches) -> None:
    for pipeline, bindings, grid in dispatches:
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bindings)
        compute.dispatch_workgroups(*grid)
    compute.end()
