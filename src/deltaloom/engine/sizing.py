"""The preflight: settles the device, the drafting and the capacity from a model's headers and the options."""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from deltaloom.backends.auto import has_real_gpu
from deltaloom.backends.backend import Card, backend
from deltaloom.engine.adapters import AdapterFolder, open_adapters
from deltaloom.engine.budget import MemoryPlan, Room, plan_memory
from deltaloom.engine.drafting.shortlist import shortlist_size
from deltaloom.engine.drafting.speculator import Drafting
from deltaloom.engine.fitter import Fitter, Wanted, full_capacity, least_capacity
from deltaloom.errors import DeviceError, OptionError
from deltaloom.formats.architectures import from_gguf
from deltaloom.formats.spec import ModelSpec
from deltaloom.formats.tensor import Tensor
from deltaloom.machine import free_memory, resident_memory, usable_cores
from deltaloom.models.decoder import build_plan
from deltaloom.options import Device, EngineOptions
from deltaloom.plan.adapters import adapter_bytes, with_adapters
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity
from deltaloom.plan.plan import Plan

SAFE_SHARE = 0.8  # Of free memory, without a budget. The rest is for other programs.
CARD_RESERVE_BYTES = 512 << 20  # For a GPU's shaders, and for the large blocks in which wgpu takes its memory.
AUTO_DEPTH = 7
EXPERT_STEP_ROWS = 512  # A step of a prompt reads nearly every expert, for a few of its rows each.
_LESS_DRAFTING: tuple[EngineOptions, ...] = {"drafter": "lookup"}, {"draft": "off"}


@dataclass(frozen=True)
class Fit:
    """What to load. `plan` is unfused, and `memory` is within `limit_bytes`.

    `base` is the plan without the `adapters`, whose weights `engine.adapters.load_adapters` adds to the model's.
    """

    plan: Plan
    base: Plan
    adapters: list[AdapterFolder]
    capacity: Capacity
    device: Device
    threads: int
    memory: MemoryPlan
    limit_bytes: int
    drafting: Drafting
    card: Card | None
    memory_at: Callable[[Capacity], MemoryPlan]  # With another context, or other slots, pages or snapshots.

    @property
    def compiler_bytes(self) -> int:
        """What is left for the processes that compile kernels, which end before weights are loaded."""
        return self.limit_bytes - self.memory.idle_bytes

    @property
    def most_effort(self) -> float:
        """A system resets a GPU that is busy for too long, so a step there must not grow with the context."""
        return self.capacity.rows if self.card else math.inf


class _Design(NamedTuple):
    """The plans for one way of drafting, before their capacity is chosen."""

    plan: Plan
    base: Plan
    drafting: Drafting
    completed: Callable[[Capacity], Capacity]
    fitter: Fitter


def fit(spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, available: int | None = None) -> Fit:
    """Keeps the checked `options` that are given, and chooses the rest. `available` is this machine's unless given."""
    if (device := options.get("device") or "auto") != "auto":
        return _fit(spec, tensors, options, available, device)
    if not has_real_gpu():
        return _fit(spec, tensors, options, available, "cpu")
    try:
        return _fit(spec, tensors, options, available, "vulkan")
    except (DeviceError, OptionError) as refusal:
        return fit_cpu_instead(spec, tensors, options, str(refusal), available)


def fit_cpu_instead(
    spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, reason: str, available: int | None = None
) -> Fit:
    """For `auto`, when the GPU will not do. It tells the user why."""
    fitted = _fit(spec, tensors, options, available, "cpu")
    logging.getLogger(__name__).warning("using the CPU, since %s", reason)
    return fitted


def _fit(
    spec: ModelSpec, tensors: Mapping[str, Tensor], options: EngineOptions, available: int | None, device: Device
) -> Fit:
    wanted = Wanted(options.get("context"), options.get("slots"), options.get("snapshots"))
    check_context(wanted.context or 0, spec)
    card = backend(device).open_card(insist=options.get("device") == device)
    threads, gpu_apart = options.get("threads") or usable_cores(), bool(card and card.is_discrete)
    card_limit = max(card.free_bytes - CARD_RESERVE_BYTES, 0) if card and card.free_bytes is not None else sys.maxsize
    free = free_memory() if available is None else available
    adapters = open_adapters(options.get("adapter"), spec, tensors)

    def draw_up(changes: EngineOptions) -> _Design:
        drafting, completed = _drafting(spec, options | changes)
        base = build_plan(spec, tensors, completed(full_capacity(PAGE_TOKENS, 1)), kv=options.get("kv") or "f16")
        plan = with_adapters(base, [adapter.ranks for adapter in adapters])
        footprint, adapted = backend(device).footprint(plan, threads), adapter_bytes(plan)

        @cache
        def memory_at(capacity: Capacity) -> MemoryPlan:
            sizes = {**plan.sizes, **completed(capacity).sizes()}
            return plan_memory(
                footprint, sizes, options, gguf=from_gguf(tensors), gpu_apart=gpu_apart, adapter_bytes=adapted
            )

        usable = free
        if available is None:  # The figure includes the interpreter, which has taken its share already.
            usable += min(resident_memory(), memory_at(least_capacity(PAGE_TOKENS, 1, 0)).idle_bytes)
        target, limit = memory_bounds(options, usable)
        rooms = Room(target, int(card_limit * SAFE_SHARE)), Room(limit, card_limit)
        return _Design(plan, base, drafting, completed, Fitter(memory_at, spec.max_context, *rooms, usable))

    design = draw_up({})
    if (options.get("draft") or "auto") == (options.get("drafter") or "auto") == "auto":
        for less in _LESS_DRAFTING:  # Drafting gives way to a small context and a working prefix cache.
            design = design if design.fitter.is_ample(wanted) else draw_up(less)
    plan, base, drafting, completed, fitter = design
    if not fitter.allows(wanted):
        raise OptionError(fitter.refusal(wanted, fits_undrafted=draw_up({"draft": "off"}).fitter.allows(wanted)))
    capacity = completed(fitter.choose(wanted))
    plan, base = plan.resized(capacity.sizes()), base.resized(capacity.sizes())
    memory, limit = fitter.memory_at(capacity), fitter.limit.host
    return Fit(plan, base, adapters, capacity, device, threads, memory, limit, drafting, card, fitter.memory_at)


def check_context(context: int, spec: ModelSpec) -> None:
    if context > spec.max_context:
        raise OptionError(f"a context of {context} is more than the model's maximum of {spec.max_context}")


def memory_bounds(options: EngineOptions, usable: int) -> tuple[int, int]:
    """The bytes that choices aim at, and the most that what is given may take. A budget that can be had is both."""
    budget = int(options.get("memory") or 0)
    return (budget, budget) if 0 < budget <= usable else (int(usable * SAFE_SHARE), usable)


def _drafting(spec: ModelSpec, options: EngineOptions) -> tuple[Drafting, Callable[[Capacity], Capacity]]:
    """How to draft, and what completes a capacity with the rows of a step and the room for drafts."""
    draft, drafter = options.get("draft") or "auto", options.get("drafter") or "auto"
    depth = draft if isinstance(draft, int) else AUTO_DEPTH * (draft == "auto")
    if depth and drafter == "mtp" and not spec.mtp:
        raise OptionError("this model has no MTP head; give it one with --mtp, or leave --drafter out")
    shortlist = shortlist_size(spec.vocab) if depth and spec.mtp and drafter != "lookup" else 0

    def completed(capacity: Capacity) -> Capacity:
        capacity = replace(capacity, rows=EXPERT_STEP_ROWS) if spec.moe else capacity
        # Deep drafts pay only in a small batch.
        rows = max(capacity.slots + depth, 2 * capacity.slots) if draft == "auto" else capacity.slots * (depth + 1)
        outputs = min(max(capacity.outputs, rows), capacity.rows)
        return replace(capacity, outputs=outputs, depth=depth, shortlist=shortlist)

    return Drafting(adaptive=draft == "auto", lookup=drafter != "mtp"), completed
