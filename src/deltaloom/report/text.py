"""A plan as plain text."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from deltaloom.engine.budget import MemoryPlan
from deltaloom.options.text import size_text
from deltaloom.plan.plan import Plan
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes
from deltaloom.report.blueprint import Blueprint
from deltaloom.report.limits import Limits
from deltaloom.report.speed import forecasts
from deltaloom.report.steps import Block, buffer_text, fold, kernel_table, kernels_of

Cells = list[Sequence[str]]


def plan_text(report: Blueprint[Any], limits: Limits | None = None) -> str:
    """With `limits`, it ends in the speed to expect."""
    fitted = report.fitted
    tables: list[Cells] = [[(name, f"{size:,}", meaning) for name, size, meaning in report.choices()]]
    if fitted.memory.gpu:
        tables.append(_gpu_memory(fitted.memory, fitted.card.name))
    tables.append(_memory(fitted.memory))
    if rollback_bytes(fitted.plan):
        tables.append(_stashes(fitted.plan))
    blocks = [
        heading(report.model, f"device: {fitted.device}", fitted.threads),
        *map(_aligned, tables),
        table(count_cells(report)),
        table(kernel_table(report), left=4),
    ]
    if limits:
        rates = [(each.name, f"{each.rate:,.1f}", "tokens/s expected") for each in forecasts(report, limits)]
        blocks.append(f"{limits_line(limits)}\n{table(rates)}")
    if report.host.for_another_machine:
        free = size_text(report.host.free_bytes, up=False)
        blocks.append(f"This is for a larger machine: this one has {free} free.")
    return "\n\n".join(blocks)


def steps_text(report: Blueprint[Any]) -> str:
    conditions = ", ".join(f"{name} {'on' if on else 'off'}" for name, on in report.fused.conditions.items())
    blocks = ("\n  ".join([block.title, *block_lines(report, block)]) for block in fold(report.fused))
    return "\n\n".join([f"conditions: {conditions}", *blocks])


def block_lines(report: Blueprint[Any], block: Block) -> Iterator[str]:
    plan = report.fused
    for step in block.steps:
        settings = [f"{name}={value:g}" for name, value in step.params.items()]
        yield " ".join([step.kernel.name, *settings, *[f"(when {step.condition})"] * bool(step.condition)])
        for port, name in step.bound():
            yield f"  {str(port.access.name).lower():<7}{port.name:<15}{name}  {buffer_text(plan, plan.buffers[name])}"
        for code, uses in groupby(kernels_of(report, step).items(), lambda use: use[1].code):
            yield f"  runs   {code.name}, of {' '.join(code.sources)}, in {' and '.join(name for name, _ in uses)}"


def count_cells(report: Blueprint[Any]) -> Cells:
    counts = {name: asdict(cost) for name, cost in report.counts.items()}
    heads = (f"{name}, {counted(report.workloads[name].tokens, 'token')}" for name in counts)
    kinds = next(iter(counts.values()))
    rows = [(kind.replace("_", " "), *(f"{cost[kind]:,}" for cost in counts.values()), "") for kind in kinds]
    return [("at an empty context", *heads, ""), *rows]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def heading(model: str, hardware: str, threads: int) -> str:
    """One line, whatever a file or a driver calls itself."""
    return " ".join(f"{model} | {hardware} | threads: {threads}".split())


def limits_line(limits: Limits) -> str:
    return (
        f"this machine reads {limits.read_bytes / 1e9:,.1f} GB/s, and peaks at {limits.int8_ops / 1e9:,.0f} Gop/s "
        f"in int8 and {limits.float_ops / 1e9:,.0f} in float"
    )


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are aligned to the left, and so is the last, which is for a remark."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust] * left + [str.rjust] * (len(widths) - left - 1) + [str.ljust]
    padded = ((align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)) for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _aligned(rows: Cells) -> str:
    """At fixed widths, so that several tables line up."""
    return "\n".join(f"{name:<20}{size:>16}  {remark}".rstrip() for name, size, remark in rows)


def _memory(memory: MemoryPlan) -> Cells:
    shared = [("GPU memory", _mib(memory.gpu_bytes), "which is this machine's own")]
    return [
        ("memory", "MiB", ""),
        *((name, _mib(nbytes), "") for name, nbytes in memory.allocations.items()),
        *((name, _mib(nbytes), "allowance") for name, nbytes in memory.allowances.items()),
        *shared * (memory.gpu_bytes > memory.card_bytes),
        ("total", _mib(memory.total_bytes), f"{memory.total_bytes / 2**30:.2f} GiB"),
    ]


def _gpu_memory(memory: MemoryPlan, card: str) -> Cells:
    return [
        ("GPU memory", "MiB", card),
        *((name, _mib(nbytes), "") for name, nbytes in memory.gpu.items()),
        ("total", _mib(memory.gpu_bytes), f"{memory.gpu_bytes / 2**30:.2f} GiB"),
    ]


def _stashes(plan: Plan) -> Cells:
    sizes = StashSizes.of(plan)
    return [
        ("carried state", "KiB", ""),
        *((name.replace("_", " "), _kib(nbytes), "") for name, nbytes in asdict(sizes).items()),
        ("together", _kib(sizes.total_bytes), ""),
        ("instead of", _kib(rollback_bytes(plan)), "for a state after each draft"),
    ]


def _kib(nbytes: int) -> str:
    return f"{nbytes / 2**10:,.1f}"


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f}"
