"""A plan, and any profile, as one page that fetches nothing and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from deltaloom.report import charts, flow, profile_text, steps, text
from deltaloom.report.blueprint import Blueprint
from deltaloom.report.limits import Limits
from deltaloom.report.profile import ProfileReport
from deltaloom.report.speed import forecasts
from deltaloom.report.work import kind_of

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {"flow": flow, "steps": steps, "text": text, "profile_text": profile_text, "kind_of": kind_of}
_TEMPLATES.filters |= {"bytes": charts.bytes_text, "number": "{:,.0f}".format}


def page(report: Blueprint[Any], limits: Limits | None, profile: ProfileReport | None = None) -> str:
    """The speeds and the roofline are the profile's, or else those to expect. With no `limits` there are none."""
    timed = profile.sections if profile else forecasts(report, limits) if limits else []
    memory = report.fitted.memory
    parts = {**memory.allocations, **{f"{name}, on the GPU": nbytes for name, nbytes in memory.gpu.items()}}
    parts["allowances"] = sum(memory.allowances.values())
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        limits=limits,
        profile=profile,
        timed=timed,
        parts=sorted(((nbytes, name) for name, nbytes in parts.items() if nbytes), reverse=True),
        roofline=limits and charts.roofline(timed, limits),
        curves=charts.memory_curves(report),
        arena=charts.memory_map(report),
    )
