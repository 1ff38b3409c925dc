"""`deltaloom plan`: what would fit, before anything is loaded."""

import json
from typing import cast

from deltaloom.cli.arguments import AsJson, Model, with_option_groups
from deltaloom.cli.terminal import printable
from deltaloom.errors import OptionError
from deltaloom.options import EngineOptions, check_options


@with_option_groups
def plan(model: Model, *, as_json: AsJson = False, engine: EngineOptions) -> None:
    """Show memory and operation counts, without loading weights.

    MODEL may also be a bare config.json. --memory may be more than this machine has, to plan for another.
    """
    from deltaloom.report.plan import report_plan
    from deltaloom.report.text import plan_text

    report = report_plan(model, cast(EngineOptions, check_options(EngineOptions, engine, OptionError)))
    print(json.dumps(report.as_dict()) if as_json else printable(plan_text(report)))
