"""The fastest that a core multiplies: a product's innermost tile, with no weights to fetch and no scales to apply."""

from deltaloom.backends.cpu.peaks import STEPS, TURNS, Probe
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.dot import dot4, partial_element
from deltaloom.backends.cpu.vector.threads import stamp
from deltaloom.backends.cpu.vector.tiles import fma, full
from deltaloom.backends.cpu.vector.values import F32, U32, Index, Tile, View
from deltaloom.backends.cpu.vector.views import Floats2, Longs2, load, store

BITS = 4  # The narrowest common codes, which AVX2 multiplies fastest.


@routine
def bursts(probe: Probe, start: int, stop: int, x: Floats2, y: Floats2, times: Longs2) -> None:
    """An item is a burst, and its end is stamped. x and y have the shape of a tile."""
    weights = load(x[0], 0, probe.isa.panel)
    for burst in range(start, stop):
        sums = _zeros(probe)
        for turn in range(TURNS):
            sums = _add_products(probe, sums, weights, x, turn & 1)  # A fixed column would leave the loop.
        _keep(y, sums)
        stamp(times[burst])


@inline
def _zeros(probe: Probe) -> Tile:
    return full(0, probe.isa.panel, probe.isa.tile_rows, partial_element(probe.isa, BITS) if probe.int8 else F32)


@inline
def _add_products(probe: Probe, sums: Tile, weights: Tile, x: View, first: Index) -> Tile:
    for step in range(STEPS):
        column = load(x + first, step, 1, probe.isa.tile_rows)
        if probe.int8:
            sums = dot4(probe.isa, BITS, sums, weights.bits(U32), column.bits(U32))
        else:
            sums = fma(column, weights, sums)
    return sums


@inline
def _keep(y: View, sums: Tile) -> None:
    store(y, 0, sums.bits(F32))
