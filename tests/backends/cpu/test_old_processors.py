import platform
import subprocess
import sys

import pytest

# In a process of its own, since a conversion that is missing is a call of address 0.
WITHOUT_F16C = """
import numpy as np

from deltaloom.backends.cpu import compiler, launches, native, panels
from deltaloom.backends.cpu.isa import Isa
from deltaloom.formats.dtypes import F16
from deltaloom.plan.kernels import KV_BLOCK

isa = Isa("plain", 4, 4, True, "nehalem", "")

def run(kernel, constant, **operands):
    code = launches.variant(kernel, constant)
    native.link(isa, code, compiler.compile_kernel(isa, code))(0, 1, **operands)

halves, zero = np.arange(2**16, dtype=np.uint16).view(np.float16), np.zeros(1, np.int32)
table, y = np.repeat(halves, isa.panel)[None].view(np.uint8), np.zeros((1, len(halves)), np.float32)
run("weights.embed", panels.panels_of(isa, F16), table=table, tokens=zero, y=y, width=len(halves))
np.testing.assert_array_equal(y[0], halves)

exact = np.unique(y[np.isfinite(y)])
ties = (exact[1:] + exact[:-1]) / 2
x = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [np.nan]], dtype=np.float32)
x = np.pad(x, (0, -len(x) % KV_BLOCK))
keys = np.zeros((1, 1, 1, len(x), isa.panel), np.float16)
values = np.zeros((1, 1, len(x) // isa.panel, 1, isa.panel), np.float16)
tables = dict(positions=zero, row_sequences=zero, page_table=zero[None], turns=np.zeros((1, 1, 2), np.int32))
sizes = dict(heads=1, kv_heads=1, dim=len(x))
pages = dict(keys=keys, values=values, key_scales=None, value_scales=None)
run("pages.store_kv", isa, k=x[None], v=x[None], **pages, **tables, **sizes)
np.testing.assert_array_equal(values.ravel(), x.astype(np.float16))
"""


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="compiles for x86")
def test_a_processor_without_f16c_widens_every_half_and_rounds_every_tie_as_numpy_does():
    result = subprocess.run([sys.executable, "-c", WITHOUT_F16C], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
