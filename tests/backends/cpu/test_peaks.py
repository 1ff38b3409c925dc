import numpy as np
import pytest

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.isa import host_isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.peaks import STEPS, TURNS, Probe
from deltaloom.backends.cpu.team import nanoseconds
from deltaloom.progress import silent


@pytest.mark.parametrize("int8", [True, False])
def test_a_burst_does_every_product_that_it_is_credited_with(int8):
    isa = host_isa()
    library.require(isa, [code := variant("peaks.bursts", Probe(isa, int8))], 1, silent)
    x, times = np.ones((isa.tile_rows, isa.panel), np.float32), np.zeros((3, 2), np.int64)
    if int8:
        x.view(np.uint8)[:] = 1
    library.function(isa, code)(0, 3, x=x, y=(y := np.zeros_like(x)), times=times)
    sums = y.view(np.uint16).reshape(*y.shape, 2).sum(axis=2) / 4 if int8 else y  # A lane may hold two halves.
    assert (sums == STEPS * TURNS).all()
    assert (np.diff(nanoseconds(times)) > 0).all()
