"""The two `deltaloom serve` commands of docs/scaling.md, from the model on."""

import shlex

from tests.test_docs import ROOT, examples

LOCAL, ON_A_CLUSTER = (
    shlex.split(code)[2:] for _, code in examples(ROOT / "docs/scaling.md") if code.startswith("deltaloom serve")
)
