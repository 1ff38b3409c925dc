"""Reports as plain text."""

from collections.abc import Sequence
from dataclasses import asdict

from deltaloom.options import size_text
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes
from deltaloom.report.limits import Limits
from deltaloom.report.plan import PREFILL_TOKENS, PlanReport


def plan_text(report: PlanReport) -> str:
    fitted, capacity, memory = report.fitted, report.fitted.capacity, report.fitted.memory
    choices = [
        ("context", f"{capacity.context:,}", "tokens in one sequence"),
        ("slots", f"{capacity.slots:,}", "sequences in one step"),
        ("snapshots", f"{capacity.snapshots:,}", "states in the prefix cache"),
        ("KV tokens", f"{report.kv_tokens:,}", f"in {report.kv}, shared by slots and snapshots"),
        ("drafts", f"{capacity.depth:,}", "of one sequence in one step, at most"),
        ("shortlist", f"{capacity.shortlist:,}", "tokens that the MTP head chooses from"),
    ]
    sizes = StashSizes.of(fitted.plan)
    stashes = [
        ("carried state", "KiB", ""),
        *((name.replace("_", " "), _kib(nbytes), "") for name, nbytes in asdict(sizes).items()),
        ("together", _kib(sizes.total_bytes), ""),
        ("instead of", _kib(rollback_bytes(fitted.plan)), "for a state after each draft"),
    ]
    parts = [
        ("memory", "MiB", ""),
        *((name, _mib(nbytes), "") for name, nbytes in memory.allocations.items()),
        *((name, _mib(nbytes), "allowance") for name, nbytes in memory.allowances.items()),
        *[("GPU memory", _mib(memory.gpu_bytes), "which is this machine's own")]
        * (memory.gpu_bytes > memory.card_bytes),
        ("total", _mib(memory.total_bytes), f"{memory.total_bytes / 2**30:.2f} GiB"),
    ]
    gpu = [
        ("GPU memory", "MiB", fitted.card.name if fitted.card else ""),
        *((name, _mib(nbytes), "") for name, nbytes in memory.gpu.items()),
        ("total", _mib(memory.gpu_bytes), f"{memory.gpu_bytes / 2**30:.2f} GiB"),
    ]
    decode, prefill = asdict(report.decode), asdict(report.prefill)
    counts = [
        ("at an empty context", "1 token", f"{f'{PREFILL_TOKENS} tokens':>22}"),
        *((name.replace("_", " "), f"{decode[name]:,}", f"{prefill[name]:>22,}") for name in decode),
    ]
    tables = [choices, *[gpu] * bool(fitted.card), parts, *[stashes] * bool(rollback_bytes(fitted.plan)), counts]
    blocks = [
        f"{report.model} | device: {fitted.device} | threads: {fitted.threads}",
        *("\n".join(f"{a:<20}{b:>16}  {c}".rstrip() for a, b, c in rows) for rows in tables),
    ]
    if report.for_another_machine:
        blocks.append(f"This is for a larger machine: this one has {size_text(report.free_bytes, up=False)} free.")
    return "\n\n".join(blocks)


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


def _kib(nbytes: int) -> str:
    return f"{nbytes / 2**10:,.1f}"


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f}"
