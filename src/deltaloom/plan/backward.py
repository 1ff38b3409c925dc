"""Derives a backward plan: the steps in reverse, each through its kernel's rule."""

from collections.abc import Collection
from dataclasses import replace

from deltaloom.errors import PlanError
from deltaloom.formats.dtypes import F32
from deltaloom.plan import kernels as op
from deltaloom.plan import training_kernels as whole
from deltaloom.plan.buffers import Role, gradient_of
from deltaloom.plan.contract import Backward, KernelSpec
from deltaloom.plan.inputs import Phase
from deltaloom.plan.plan import Plan, Step
from deltaloom.plan.rewrite import Graph

_BACKWARD: dict[Phase, Phase] = {"model": "backward", "loss": "loss_backward"}
# Results that cost more to compute again than to keep. A sum is among them since its terms are larger.
_DEAR = op.MATMUL, op.EXPERT_MATMUL, whole.SELF_ATTENTION, whole.DELTA_SCAN, op.ADD, op.MIX_EXPERTS


def trainable(plan: Plan) -> list[str]:
    """Every weight that some kernel has a gradient for."""
    found = (plan.owner(step.bindings[port]) for step in plan.steps for port in _differentiable(step.kernel))
    return list({buffer.name: None for buffer in found if buffer.role is Role.WEIGHT})


def with_backward(plan: Plan, result: str, trained: Collection[str], recomputed: Collection[int] = ()) -> Plan:
    """Adds the steps that add to `gradient_of` each `trained` weight, given that of `result` as an input.

    Cheap activations are always computed again where they are needed. A `recomputed` layer keeps only its input.
    """
    derivation = _Derivation(plan, trained, recomputed)
    seed = replace(plan.buffers[result], name=gradient_of(result), role=Role.INPUT)
    derivation.gradients[result] = derivation.graph.declare(seed)
    for step in reversed(plan.steps):
        derivation.reverse(step)
    steps = *plan.steps, *derivation.steps
    return Plan(plan.sizes, derivation.graph.buffers, steps, plan.conditions, checked=set(plan.steps))


def _differentiable(kernel: KernelSpec) -> list[str]:
    return [*kernel.passes, *(port for rule in kernel.backward for port in rule.gradients)]


class _Derivation:
    def __init__(self, plan: Plan, trained: Collection[str], recomputed: Collection[int]) -> None:
        self.graph = Graph(plan)
        self.steps: list[Step] = []
        self.gradients: dict[str, str] = {}  # For a buffer, the sum over the readers that have been reversed.
        self._plan, self._recomputed = plan, recomputed
        self._again: dict[str, str] = {}
        self._varying = set(trained)  # What depends on a trained weight. Nothing else gets a gradient.
        for step in plan.steps:
            if self._varies(step, _differentiable(step.kernel)):
                self._varying.add(step.bindings["y"])
            elif self._varies(step, [port.name for port, _ in step.reads]) and step.kernel is not op.ROUTE:
                raise PlanError(f"the kernel {step.kernel.name} has no backward rule")

    def reverse(self, step: Step) -> None:
        if not (dy := self.gradients.pop(step.bindings["y"], None)):
            return
        step = replace(step, phase=_BACKWARD[step.phase])
        for port in step.kernel.passes:
            self._contribute(step, port, dy)
        for rule, kernel in zip(step.kernel.backward, step.kernel.backward_kernels, strict=True):
            if self._varies(step, rule.gradients):
                kept = {port: self._value(step.bindings[port]) for port in rule.keeps}
                gradients = {port: self._declare(step, port, rule) for port in rule.gradients}
                bindings = kept | {"dy": dy} | {f"d{port}": name for port, name in gradients.items()}
                self.steps.append(replace(step, kernel=kernel, bindings=bindings))
                for port, name in gradients.items():
                    self._contribute(step, port, name)

    def _varies(self, step: Step, ports: Collection[str]) -> bool:
        return any(self._plan.owner(step.bindings[port]).name in self._varying for port in ports)

    def _declare(self, step: Step, port: str, rule: Backward) -> str:
        buffer = self._plan.owner(step.bindings[port])
        if rule.adds:
            if buffer.dtype != F32:
                raise PlanError(f"only F32 weights can be trained, and {buffer.name} is {buffer.dtype}")
            return self.graph.declare(replace(buffer, name=gradient_of(buffer.name), role=Role.GRADIENT_SUM))
        name, alias_of = f"{step.bindings['y']}.d{port}", self._value(buffer.name) if rule.in_place else None
        return self.graph.declare(replace(buffer, name=name, role=Role.GRADIENT, alias_of=alias_of))

    def _contribute(self, step: Step, port: str, gradient: str) -> None:
        """Counts one reader's share of the gradient of the activation at a port."""
        buffer = self._plan.buffers[step.bindings[port]]
        if buffer.role is Role.WEIGHT or not self._varies(step, [port]):
            return
        if earlier := self.gradients.get(buffer.name):
            total = self.graph.declare(replace(buffer, name=f"{step.bindings['y']}.d{port}.sum", role=Role.GRADIENT))
            bindings = {"x": gradient, "other": earlier, "y": total}
            self.steps.append(replace(step, kernel=op.ADD, bindings=bindings, params={}))
            gradient = total
        self.gradients[buffer.name] = gradient

    def _value(self, name: str) -> str:
        """A buffer that holds a forward value by now: the original, or a new one whose steps this adds."""
        if self._is_kept(name):
            return name
        if name not in self._again:
            writer = self.graph.writers[name]
            bindings = {port.name: self._value(read) for port, read in writer.reads}
            for port, written in writer.writes:
                again = replace(self._plan.buffers[written], name=f"{written}.again")
                bindings[port.name] = self._again[written] = self.graph.declare(again)
            self.steps.append(replace(writer, bindings=bindings, phase="backward"))
        return self._again[name]

    def _is_kept(self, name: str) -> bool:
        if self._plan.buffers[name].role is not Role.ACTIVATION:
            return True
        writer = self.graph.writers[name]
        if writer.phase == "loss" or any(reader.layer != writer.layer for reader in self.graph.readers[name]):
            return True
        return writer.kernel in _DEAR and writer.layer not in self._recomputed
