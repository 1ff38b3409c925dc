"""A training plan, loaded: samples in, losses and gradients out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.backend import load_program
from deltaloom.backends.host import read_flat
from deltaloom.errors import PlanError
from deltaloom.formats.adapter import Adapter, Lora
from deltaloom.formats.dtypes import F32
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor
from deltaloom.plan.buffers import gradient_of
from deltaloom.plan.inputs import Extent
from deltaloom.plan.training import LOSSES, lora_names
from deltaloom.progress import Progress, silent
from deltaloom.train.sizing import TrainingFit, activation_sums, loss_pieces


@dataclass(frozen=True)
class Sample:
    """`scored[t]` says whether predicting token t carries loss, which the first token's cannot."""

    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]


class Learner:
    """`adapter` has the first values of the fit's LoRAs. The same calls give the same bits on any number of threads."""

    def __init__(
        self, fitted: TrainingFit, tensors: Mapping[str, Tensor], adapter: Adapter | None, progress: Progress = silent
    ) -> None:
        self.plan, self._loras = fitted.plan, fitted.loras or {}
        self._activation_sums = activation_sums(self.plan)
        weights = dict(tensors)
        for matrix, lora in (adapter or {}).items():
            weights |= {
                name: Tensor.of(name, x) for name, x in zip(lora_names(matrix), (lora.down, lora.up), strict=True)
            }
        weights |= {name: as_floats(weights[name]) for name in self.plan.trained}
        compiler_bytes = fitted.limit_bytes - fitted.memory.idle_bytes
        self.program = load_program(fitted.device, self.plan, weights, fitted.threads, progress, compiler_bytes)

    def losses(self, samples: Sequence[Sample]) -> list[float]:
        """Each sample's summed loss, from one pass over them all."""
        return self._run(samples, None)

    def learn(self, samples: Sequence[Sample], weight: float) -> list[float]:
        """The same, and adds `weight` times the gradient of their sum to that of each trained weight."""
        return self._run(samples, weight)

    def tensors(self) -> dict[str, Tensor]:
        """The trained weights. Reading one gives its values at that time."""
        return {name: self.as_tensor(name, self.program.view(name)) for name in self.plan.trained}

    def gradients(self) -> dict[str, Tensor]:
        return {name: self.as_tensor(name, self.program.view(gradient_of(name))) for name in self.plan.trained}

    def adapter(self) -> Adapter:
        trained = self.tensors()
        halves = {matrix: [trained[name].array() for name in lora_names(matrix)] for matrix in self._loras}
        return {matrix: Lora(down, up, self._loras[matrix].scale) for matrix, (down, up) in halves.items()}

    def as_tensor(self, name: str, view: NDArray[np.float32]) -> Tensor:
        """Memory that is laid out as the named weight's is."""
        shape = self.plan.buffers[name].extents(self.plan.sizes)

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return read_flat(view, start * shape[-1], stop * shape[-1]).view(np.uint8).reshape(stop - start, -1)

        return Tensor(name, F32, shape, read)

    def close(self) -> None:
        self.program.close()

    def _run(self, samples: Sequence[Sample], weight: float | None) -> list[float]:
        program, view = self.program, self.program.view
        tokens, extent = self._write(samples)
        output_rows = np.flatnonzero(np.concatenate([sample.scored for sample in samples])) - 1
        losses = np.empty(len(output_rows))
        program.run(extent)
        for name in self._activation_sums:
            view(name)[: extent.rows] = 0
        for piece in loss_pieces(self.plan, len(output_rows)):
            rows = output_rows[piece]
            view("output_rows")[: len(rows)], view("targets")[: len(rows)] = rows, tokens[rows + 1]
            program.run(replace(extent, outputs=len(rows), phase="loss"))
            losses[piece] = view(LOSSES)[: len(rows)]
            if weight is not None:
                view(gradient_of(LOSSES))[:] = weight
                program.run(replace(extent, outputs=len(rows), phase="loss_backward"))
        if weight is not None:
            program.run(replace(extent, phase="backward"))
        ends = np.cumsum([sample.scored.sum() for sample in samples])
        return [float(own.sum()) for own in np.split(losses, ends[:-1])]

    def _write(self, samples: Sequence[Sample]) -> tuple[NDArray[np.int32], Extent]:
        """Checks every index that a kernel will follow, and lays the samples end to end."""
        sizes, lengths = self.plan.sizes, [len(sample.tokens) for sample in samples]
        if not all(lengths) or not 0 < sum(lengths) <= sizes["rows"]:
            raise PlanError(f"a pass takes 1 to {sizes['rows']} tokens, and no empty sample")
        if any(len(sample.scored) != len(sample.tokens) or sample.scored[0] for sample in samples):
            raise PlanError("a sample scores tokens that it cannot predict")
        tokens = np.concatenate([sample.tokens for sample in samples])
        if not 0 <= tokens.min() <= tokens.max() < sizes["vocab"]:
            raise PlanError("a sample has a token id out of range")
        positions = np.concatenate(list(map(np.arange, lengths)))
        self.program.view("tokens")[: len(tokens)], self.program.view("positions")[: len(tokens)] = tokens, positions
        return tokens, Extent(len(tokens), 1, 0, max(lengths), int(positions.sum()) + len(tokens))
