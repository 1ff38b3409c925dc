"""Fits the context and the number of slots to the model, to each other and to memory."""

from collections.abc import Mapping

from deltaloom.errors import OptionError
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.models.decoder import build_plan
from deltaloom.plan.arena import ARENA_ROLES, lay_out
from deltaloom.plan.buffers import Role
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity
from deltaloom.plan.plan import Plan

SAFE_SHARE = 0.8  # Of free memory, for what is chosen by default. The rest is for the interpreter and other programs.
MOST_SLOTS = 8
USEFUL_CONTEXT = 16_384  # A default number of slots never cuts the default context below this.
LEAST_CONTEXT = 2048  # A default context may go past the safe share to reach this.


def full_capacity(context: int, slots: int) -> Capacity:
    """A capacity in which every slot can fill its context, so that pages never run out."""
    return Capacity(context, slots, slots * _pages(context), outputs=max(Capacity.outputs, slots))


def fit_plan(
    spec: ModelSpec, tensors: Mapping[str, Tensor], context: int | None, slots: int | None, free: int
) -> tuple[Plan, Capacity]:
    """The plan and its capacity, with `context` and `slots` as given or, where None, fitted to `free` bytes."""
    if context and context > spec.max_context:
        raise OptionError(f"a context of {context} is more than the model's maximum of {spec.max_context}")
    capacity = full_capacity(context or spec.max_context, slots or MOST_SLOTS)
    plan = build_plan(spec, tensors, capacity)
    memory = _Memory(plan)
    safe = int(free * SAFE_SHARE)
    if not slots:
        wanted = context or min(USEFUL_CONTEXT, spec.max_context)
        slots = next((count for count in range(MOST_SLOTS, 1, -1) if memory.context_in(safe, count) >= wanted), 1)
    context = context or min(max(memory.context_in(safe, slots), LEAST_CONTEXT), spec.max_context)
    fitted = full_capacity(context, slots)
    if (needed := memory.total(fitted)) > free:
        most = memory.context_in(free, slots)
        remedy = f"a context of {most} would fit" if most else "use a smaller model, or a smaller quantisation of it"
        raise OptionError(
            f"the model needs {needed / 2**30:.2f} GiB with a context of {context} in {slots} slot{'s' * (slots > 1)}, "
            f"but {free / 2**30:.2f} GiB is free; {remedy}{', or use fewer slots' * (slots > 1)}"
        )
    return plan if fitted == capacity else build_plan(spec, tensors, fitted), fitted


class _Memory:
    """The bytes of a plan's buffers at other capacities."""

    def __init__(self, plan: Plan) -> None:
        self._sizes = plan.sizes
        weights = sum(buffer.nbytes(plan.sizes) for buffer in plan.used.values() if buffer.role is Role.WEIGHT)
        self._fixed = weights + lay_out(plan, [[step] for step in plan.steps]).nbytes
        self._sized = [buffer for buffer in plan.used.values() if buffer.role not in (Role.WEIGHT, *ARENA_ROLES)]

    def total(self, capacity: Capacity) -> int:
        sizes = {**self._sizes, **capacity.sizes()}
        return self._fixed + sum(buffer.nbytes(sizes) for buffer in self._sized)

    def context_in(self, budget: int, slots: int) -> int:
        """The longest context of whole pages that fits. Each further page costs the same."""
        empty, one_page = (self.total(full_capacity(context, slots)) for context in (0, PAGE_TOKENS))
        return max(budget - empty, 0) // max(one_page - empty, 1) * PAGE_TOKENS


def _pages(context: int) -> int:
    return -(-context // PAGE_TOKENS)
