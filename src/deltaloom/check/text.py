"""A check's report as plain text."""

from collections.abc import Iterator

from deltaloom.check.layers import LARGEST_ERROR
from deltaloom.check.report import CheckReport
from deltaloom.options.text import size_text

_VERDICTS = {True: "ok", False: "FAILED", None: "not tried, with these options"}


def check_text(report: CheckReport) -> str:
    facts = [
        ("model", f"{report.model} ({report.architecture})"),
        ("weights", ", ".join(f"{size_text(nbytes)} of {name}" for name, nbytes in report.types.items())),
        *report.machine.items(),
    ]
    tables = ("\n".join(f"{name:<26}{value}" for name, value in rows) for rows in (facts, _findings(report)))
    return "\n\n".join([*tables, "Every check passed." if report.passed else _advice(report)])


def _findings(report: CheckReport) -> Iterator[tuple[str, str]]:
    yield "file", _VERDICTS[not report.damage]
    yield from (("", f"{tensor}: {fault}") for tensor, fault in report.damage.items())
    if report.damage:
        return
    wrong = [layer for layer in report.layers if not layer.passed]
    yield "kernels", _VERDICTS[not wrong]
    for layer in wrong or [max(report.layers, key=lambda layer: layer.error)]:
        yield "", f"{'' if wrong else 'at worst, '}layer {layer.layer} is {layer.error:.2%} from the reference"
    yield "logits are numbers", _VERDICTS[report.finite]
    if not report.perplexity:
        return
    yield from ((f"same bits {way}", _VERDICTS[same]) for way, same in report.same_bits.items())
    scored = f"{report.perplexity.tokens:,} tokens, in windows of {report.perplexity.window:,}"
    yield "perplexity", f"{report.perplexity.value:,.3f} over {scored}"
    drafts = report.drafted and f"{report.accepted / report.drafted:.0%} of {report.drafted} drafts"
    yield "MTP acceptance", drafts or "no MTP head is in use"


def _advice(report: CheckReport) -> str:
    if report.damage:
        return "The file is damaged. Fetch or convert it again."
    return (
        f"This machine does not compute the model as it should: logits that are numbers, the same bits every way, and "
        f"each layer within {LARGEST_ERROR:.0%}. Please report it, with this output."
    )
