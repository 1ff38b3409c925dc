"""A profile as plain text."""

from collections.abc import Sequence

from deltaloom.report.limits import Limits
from deltaloom.report.profile import ProfileReport
from deltaloom.report.sections import Section
from deltaloom.report.text import counted, heading, limits_line, table


def profile_text(report: ProfileReport) -> str:
    blocks = [f"{heading(report.model, report.hardware, report.threads)}\n{limits_line(report.limits)}"]
    blocks += [f"{part.name}: {summary(part)}\n{table(cells(part, report.limits))}" for part in report.sections]
    return "\n\n".join(blocks)


def summary(part: Section) -> str:
    unit = "row" if part.name == "verify" else "token"  # A draft that is rejected gives no token.
    return (
        f"{counted(part.tokens, unit)} in {counted(part.steps, 'step')}, "
        f"{part.wall_seconds * 1e3:,.1f} ms of wall time, {part.rate:,.1f} {unit}s/s"
    )


def cells(part: Section, limits: Limits) -> list[Sequence[str]]:
    """A heading, the kernels, the overheads and their sum."""

    def time(seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:,.2f}", f"{seconds / part.wall_seconds:.1%}"

    lines: list[Sequence[str]] = [("kernel", "calls", "ms", "of wall", "GB/s", "of limit", "Gop/s", "of peak", "")]
    for row in part.rows:
        memory, arithmetic = row.shares(limits)
        rates = f"{row.byte_rate / 1e9:,.1f}", f"{memory:.0%}", f"{row.op_rate / 1e9:,.1f}", f"{arithmetic:.0%}"
        kind = "int8" if row.kernel.code.int8 else "float"
        lines.append((row.kernel.label, f"{row.calls:,}", *time(row.seconds), *rates, kind))
    lines += [(name, "", *time(seconds), *[""] * 5) for name, seconds in part.overheads.items()]
    byte_rate, op_rate = part.cost.total_bytes / part.wall_seconds, part.cost.total_ops / part.wall_seconds
    rates = f"{byte_rate / 1e9:,.1f}", f"{byte_rate / limits.read_bytes:.0%}", f"{op_rate / 1e9:,.1f}", ""
    return [*lines, ("all rows", "", *time(part.measured_seconds), *rates, "")]
