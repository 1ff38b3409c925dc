"""Measures the cores' peak rates of arithmetic. The probe is compiled when a report first asks, and kept."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from deltaloom.backends.cpu import library
from deltaloom.backends.cpu.isa import Isa, host_isa
from deltaloom.backends.cpu.launches import variant
from deltaloom.backends.cpu.native import Variant
from deltaloom.backends.cpu.team import nanoseconds
from deltaloom.progress import Progress

STEPS, TURNS = 4, 2048  # Columns in a turn, and turns in a burst: some 15 us, which the system seldom interrupts.
BURSTS = 2000


@dataclass(frozen=True)
class Probe:
    isa: Isa
    int8: bool


def peak_rates(threads: int, progress: Progress) -> tuple[float, float]:
    """Operations a second in int8 and in float32, with that many threads at work together."""
    isa = host_isa()
    codes = [variant("peaks.bursts", Probe(isa, int8)) for int8 in (True, False)]
    library.require(isa, codes, 1, progress)
    x = np.random.default_rng(0).standard_normal((isa.tile_rows, isa.panel), np.float32)  # Zeros would save power.
    operations = 2 * x.size * STEPS * TURNS

    def rate(code: Variant) -> float:
        times = np.zeros((BURSTS, 2), np.int64)
        library.function(isa, code)(0, BURSTS, x=x, y=np.empty_like(x), times=times)
        return 1e9 * operations / float(np.median(np.diff(nanoseconds(times))))

    with ThreadPoolExecutor(threads) as pool:
        words, floats = (sum(pool.map(rate, [code] * threads)) for code in codes)
    return 4 * words, floats
