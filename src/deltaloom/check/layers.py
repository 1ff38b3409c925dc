"""Compares a back end with the reference on a model's own weights, half a layer at a time.

Each half gets the reference's input, so an error is its own, a larger term beside it cannot hide one, and a router sees
the same rows on both sides. Only one half's weights are in memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.backend import load_program
from deltaloom.backends.program import Program, Span
from deltaloom.backends.step import Chunk, Draw, write_batch
from deltaloom.engine.sizing import Fit
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.formats.dtypes import F32
from deltaloom.models.decoder import build_plan
from deltaloom.options import Kv
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import Capacity
from deltaloom.plan.plan import Plan, Step
from deltaloom.progress import Progress

TOKENS = 32
LARGEST_ERROR = 0.2  # Int8 activations and KV give up to a quarter of this, and a wrong kernel about 1.

Values = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class LayerError:
    """`error` is relative to what the half adds to a row. It is the median row's, since a near tie in a quantised
    router may give one row other experts."""

    layer: str
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= LARGEST_ERROR


def compare_layers(
    model: ModelFiles, fitted: Fit, kv: Kv, tokens: Sequence[int], progress: Progress
) -> Iterator[LayerError]:
    chunk = Chunk(0, 0, tokens[:TOKENS], (0,), [Draw()] * TOKENS)
    plan = build_plan(model.spec, model.tensors, Capacity(TOKENS, 1, 1, rows=TOKENS, outputs=TOKENS), kv)
    mlp = "experts" if model.spec.moe else "MLP"
    halves = (f"{index} ({half})" for index, kind in enumerate(model.spec.layers) for half in (kind, mlp))
    names = "embedding", *halves, "LM head"
    values: Values = {}
    for done, (name, part) in enumerate(zip(names, _parts(plan), strict=True)):
        progress("Comparing the layers", done, len(names))
        with closing(load_program("reference", part, model.tensors, 1)) as reference:
            expected = _run(reference, chunk, values)
        with closing(load_program(fitted.device, part, model.tensors, fitted.threads)) as program:
            actual = _run(program, chunk, values)
        # A half's first step reads the residual, which it passes on with its own term added.
        residual = values[part.steps[0].bindings["x"]] if part.steps[0].layer is not None else 0
        errors = [_norms(actual[key] - rows) / _norms(rows - residual).clip(1e-30) for key, rows in expected.items()]
        yield LayerError(name, float(np.median(errors, axis=1).max()))
        values |= expected


def _parts(plan: Plan) -> Iterator[Plan]:
    """A plan for each half, and for what comes before and after them. What passes between them is input or output."""
    ends = accumulate((bool(step.kernel.passes) for step in plan.steps), initial=0)
    halves = dict(zip(plan.steps, ends, strict=False))  # Each ends with a step that passes the residual on.
    parts = [tuple(steps) for _, steps in groupby(plan.steps, lambda step: (step.layer, halves[step]))]
    given = [_read(steps) - _written(steps) for steps in parts]
    passed = {name for names in given for name in names if plan.buffers[name].role is Role.ACTIVATION}
    for steps, inputs in zip(parts, given, strict=True):
        names = _read(steps) | _written(steps)
        buffers = {name: plan.buffers[name] for name in names | {plan.owner(name).name for name in names}}
        for name in passed & names:
            buffers[name] = replace(buffers[name], role=Role.INPUT if name in inputs else Role.OUTPUT)
        yield Plan(plan.sizes, dict(sorted(buffers.items())), steps, plan.conditions)


def _read(steps: Sequence[Step]) -> set[str]:
    return {name for step in steps for _, name in step.reads}


def _written(steps: Sequence[Step]) -> set[str]:
    return {name for step in steps for _, name in step.writes}


def _run(program: Program, chunk: Chunk, values: Mapping[str, NDArray[np.float32]]) -> Values:
    plan, extent = program.plan, write_batch(program, [chunk])
    for name in values.keys() & plan.used:
        program.view(name)[:] = values[name]
    program.run(extent)
    outputs = [buffer for buffer in plan.used.values() if buffer.role is Role.OUTPUT and buffer.dtype == F32]
    spans = [Span(buffer.name, 0, TOKENS * buffer.extents(plan.sizes)[-1]) for buffer in outputs]
    return {span.name: program.read(span).reshape(TOKENS, -1).copy() for span in spans}


def _norms(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    norms: NDArray[np.float32] = np.linalg.norm(rows, axis=1)
    return norms
