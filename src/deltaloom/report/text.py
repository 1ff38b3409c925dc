"""Reports as plain text."""

from dataclasses import asdict

from deltaloom.options import size_text
from deltaloom.plan.stash_sizes import StashSizes, rollback_bytes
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


def _kib(nbytes: int) -> str:
    return f"{nbytes / 2**10:,.1f}"


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f}"
