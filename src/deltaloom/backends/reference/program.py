"""Runs a plan as written, one NumPy call a step."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaloom.backends.host import HostProgram
from deltaloom.backends.reference import adapters, backward, experts, kernels, recurrent, sampling, whole
from deltaloom.backends.reference.footprint import ReferenceFootprint
from deltaloom.backends.timeline import Timeline
from deltaloom.errors import OptionError, PlanError
from deltaloom.formats.tensor import NUMPY_TYPES, Tensor
from deltaloom.plan.buffers import Buffer, Role
from deltaloom.plan.contract import Access, KernelSpec
from deltaloom.plan.inputs import Extent
from deltaloom.plan.plan import Plan, Step


def code_for(kernel: KernelSpec) -> Callable[..., NDArray[Any]]:
    """The function that runs a kernel, in any dtype."""
    for module in kernels, recurrent, experts, adapters, sampling, whole, backward:
        if code := vars(module).get(kernel.name):
            return code  # type: ignore[no-any-return]
    raise PlanError(f"the reference back end has no kernel {kernel.name}")


class ReferenceProgram(HostProgram):
    """Matrices stay in their file, and are read again in each step."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Tensor]) -> None:
        self.plan = plan
        source = "".join(map(inspect.getsource, (kernels, recurrent, experts, adapters)))
        self.numerics = f"reference {np.__version__} {hashlib.sha256(source.encode()).hexdigest()}"
        self._code = {step.kernel: code_for(step.kernel) for step in plan.steps}
        self._wanted = {kernel: inspect.signature(code).parameters for kernel, code in self._code.items()}
        footprint = ReferenceFootprint(plan)
        arena = footprint.arena(plan.sizes)
        shared = np.zeros(arena.nbytes, np.uint8)
        memory = {name: shared[place.offset :] for name, place in arena.placements.items()}
        memory |= {name: np.zeros(nbytes, np.uint8) for name, nbytes in footprint.buffers(plan.sizes).items()}
        self._arrays = {name: self._array(plan.used[name], block) for name, block in memory.items()}
        for name in plan.trained:
            self._arrays[name][:] = tensors[name].array()
        self._tensors = {**tensors, **{name: Tensor.of(name, self._arrays[name]) for name in plan.trained}}

    def view(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def run(self, extent: Extent) -> None:
        for step in (step for step in self.plan.steps if step.phase == extent.phase):
            given = {**self.plan.variables(step, extent), **step.params, **self._operands(step, extent)}
            if (y := given.get("y")) is None or len(y) or "carries" in given:  # A flush has no rows.
                result = self._code[step.kernel](**{name: given.get(name) for name in self._wanted[step.kernel]})
                written = [
                    given[port.name] for port, _ in step.writes if port.access is Access.WRITE and not port.state
                ]
                for target, values in zip(written, result if len(written) > 1 else [result], strict=False):
                    target[:] = values.reshape(target.shape)

    def time(self, work: Callable[[], object]) -> Timeline:
        raise OptionError("the reference back end is not timed; use --device cpu or --device vulkan")

    def close(self) -> None:
        self._arrays.clear()

    def _array(self, buffer: Buffer, memory: NDArray[np.uint8]) -> NDArray[Any]:
        return np.ndarray(buffer.extents(self.plan.sizes), NUMPY_TYPES[buffer.dtype], memory)

    def _operands(self, step: Step, extent: Extent) -> dict[str, Any]:
        sizes = {**self.plan.sizes, **(counts := extent.sizes())}
        operands: dict[str, Any] = {}
        for port, name in step.bound():
            buffer = self.plan.owner(name)
            if buffer.role is Role.WEIGHT:
                tensor = self._tensors[buffer.name]
                operands[port.name] = tensor if len(port.dtypes) > 1 else tensor.array()
            elif port.shape.split()[0] in (*counts, "routes", "rows*active"):
                operands[port.name] = self._arrays[buffer.name][: buffer.shape[0].size(sizes)]
            else:
                operands[port.name] = self._arrays[buffer.name]
        return operands
