"""Builds the plan that trains a model, recomputing as few of its layers as memory allows."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import get_args

from deltaloom.backends.backend import backend
from deltaloom.engine.budget import INTERPRETER_BYTES, MemoryPlan, tokenizer_bytes
from deltaloom.engine.sizing import memory_bounds
from deltaloom.errors import OptionError
from deltaloom.formats.architectures import from_gguf
from deltaloom.formats.dtypes import FLOAT_TYPES
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.stored import as_floats
from deltaloom.formats.tensor import Tensor
from deltaloom.machine import free_memory, resident_memory, usable_cores
from deltaloom.models.decoder import build_plan
from deltaloom.options import Device, EngineOptions, TrainingDevice
from deltaloom.options.text import size_text
from deltaloom.plan.backward import trainable, with_backward
from deltaloom.plan.buffers import Role, gradient_of
from deltaloom.plan.cost import Cost
from deltaloom.plan.inputs import Capacity, Extent
from deltaloom.plan.plan import Plan
from deltaloom.plan.training import LOSSES, LoraShape, lora_names, with_loras, with_loss

PASS_ROWS = 512  # Short samples are packed up to this many tokens, by which products have reached their full speed.
LOSS_ROWS = 192  # Of logits at once. Each piece reads the head twice, which takes a twentieth of its time.
PLAN_STEP_BYTES = 12 << 10  # Python's objects for a step: in each plan that is tried, fused, and packed for a tape.
SAVING_BYTES = 48 << 20  # Jinja, and the pieces of a file that is being written.
ADAPTER_COPIES = 2  # Beside the program's: the one that it starts from, and the one that is being saved.


@dataclass(frozen=True)
class TrainingFit:
    """`plan` is unfused. It recomputes its first `recomputed` layers, and trains `loras`, or else every weight."""

    plan: Plan
    loras: Mapping[str, LoraShape] | None
    recomputed: int
    device: Device
    threads: int
    memory: MemoryPlan
    limit_bytes: int

    def cost(self) -> Cost:
        return sum(map(self.plan.cost, self.full_pass()), Cost())

    def full_pass(self) -> list[Extent]:
        """The runs for one sequence, with loss on every token."""
        rows = self.plan.sizes["rows"]
        whole = Extent(rows, 1, 0, rows, rows * (rows + 1) // 2)
        extents = [whole, replace(whole, phase="backward")]
        for piece in loss_pieces(self.plan, rows):
            extents += [loss := replace(whole, outputs=len(piece), phase="loss"), replace(loss, phase="loss_backward")]
        return extents


def loss_pieces(plan: Plan, outputs: int) -> list[range]:
    """The fewest pieces of equal size, or nearly, that the plan has room for."""
    count = -(-outputs // plan.sizes["outputs"])
    return [range(outputs * piece // count, outputs * (piece + 1) // count) for piece in range(count)]


def fit_training(
    spec: ModelSpec,
    tensors: Mapping[str, Tensor],
    options: EngineOptions,
    *,
    rows: int,
    loras: Mapping[str, LoraShape] | None,
    held_bytes: int = 0,
    available: int | None = None,
) -> TrainingFit:
    """`rows` is the most tokens in one pass, and `held_bytes` what the data takes. `available` is this machine's."""
    if (device := options.get("device") or "auto") not in get_args(TrainingDevice):
        raise OptionError("training runs on the CPU; leave --device out")
    device, threads = "cpu" if device == "auto" else device, options.get("threads") or usable_cores()
    forward, trained = _forward(spec, tensors, rows, loras)
    usable = free_memory() + resident_memory() if available is None else available
    target, limit = memory_bounds(options, usable)

    @cache
    def recomputing(layers: int) -> TrainingFit:
        plan = with_backward(forward, LOSSES, trained, range(layers))
        footprint = backend(device).footprint(plan, threads)
        allocations = footprint.allocations(plan.sizes)
        cleared = sum(plan.buffers[name].nbytes(plan.sizes) for name in activation_sums(plan))
        trained_bytes = allocations["gradients"] - cleared
        allocations["optimiser"] = 2 * trained_bytes
        allowances = Counter(
            interpreter=INTERPRETER_BYTES + PLAN_STEP_BYTES * len(plan.steps),
            tokenizer=tokenizer_bytes(spec.vocab, gguf=from_gguf(tensors)),
            data=held_bytes,
            saving=SAVING_BYTES + (0 if loras is None else ADAPTER_COPIES * trained_bytes),
        )
        allowances.update(footprint.allowances(plan.sizes, quantising=bool(options.get("quant"))))
        memory = MemoryPlan(dict(+allocations), dict(allowances), {}, gpu_apart=False)
        return TrainingFit(plan, loras, layers, device, threads, memory, limit)

    def fits(layers: int) -> bool:
        return recomputing(layers).memory.total_bytes <= target

    # The fewest layers that fit, or else all. Most runs need none, and each try builds a plan.
    fitted = recomputing(0 if fits(0) else bisect_left(range(len(spec.layers)), True, lo=1, key=fits))
    if (needed := fitted.memory.total_bytes) > limit:
        room = "--memory allows" if limit < usable else "this machine can spare"
        remedies = ["shorter samples", "a smaller model" if loras else "LoRA in place of --full"]
        remedies += [f"--memory {size_text(needed)}"] * (needed < usable)
        raise OptionError(
            f"training on {rows} tokens at once needs {size_text(needed)} of memory, but {room} "
            f"{size_text(limit, up=False)}; use {', or '.join(remedies)}"
        )
    return fitted


def activation_sums(plan: Plan) -> list[str]:
    """The gradient sums that are not a weight's. They last for one pass."""
    sums = {name for name, buffer in plan.used.items() if buffer.role is Role.GRADIENT_SUM}
    return sorted(sums - set(map(gradient_of, plan.trained)))


def _forward(
    spec: ModelSpec, tensors: Mapping[str, Tensor], rows: int, loras: Mapping[str, LoraShape] | None
) -> tuple[Plan, list[str]]:
    """The plan up to the loss, and the weights to train."""
    capacity = Capacity(context=rows, slots=1, pages=1, rows=rows, outputs=min(rows, LOSS_ROWS))
    if loras is not None:
        plan = with_loras(with_loss(build_plan(spec, tensors, capacity)), loras)
        return plan, [name for matrix in loras for name in lora_names(matrix)]
    if coded := next((tensor for tensor in tensors.values() if tensor.dtype not in FLOAT_TYPES), None):
        raise OptionError(f"--full needs float weights, and {coded.origin} is {coded.dtype}; leave it out for LoRA")
    plan = with_loss(build_plan(spec, {name: as_floats(tensor) for name, tensor in tensors.items()}, capacity))
    return plan, trainable(plan)
