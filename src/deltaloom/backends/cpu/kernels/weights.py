"""Kernels that move whole rows into panels, between them and out again."""

from deltaloom.backends.cpu.kernels.records import copy_lane, read_lane, write_lane
from deltaloom.backends.cpu.panels import FloatPanels, Panels
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.views import Bytes2, Floats2, Ints


@routine
def repack(panels: Panels | FloatPanels, start: int, stop: int, stored: Bytes2, weight: Bytes2, depth: int) -> None:
    """An item is a row of `stored`, which is in the file's form."""
    for row in range(start, stop):
        panel, lane = weight[row // panels.isa.panel], row % panels.isa.panel
        for block in range(depth // panels.dtype.block):
            write_lane(
                panels, stored[row] + block * panels.dtype.block_bytes, panel + block * panels.record_bytes, lane
            )


@routine
def embed(
    panels: Panels | FloatPanels, start: int, stop: int, table: Bytes2, tokens: Ints, y: Floats2, width: int
) -> None:
    """An item is a row. The table is in panels, so a tied head needs no second copy."""
    for row in range(start, stop):
        panel, lane = table[tokens[row] // panels.isa.panel], tokens[row] % panels.isa.panel
        for block in range(width // panels.dtype.block):
            for span in range(panels.spans):
                read_lane(panels, panel + block * panels.record_bytes, lane, span, y[row] + block * panels.dtype.block)


@routine
def gather_rows(
    panels: Panels | FloatPanels,
    start: int,
    stop: int,
    table: Bytes2,
    shortlist: Ints,
    held: Ints,
    y: Bytes2,
    listed: int,
    depth: int,
) -> None:
    """An item is a panel of y."""
    lanes = panels.isa.panel
    for row in range(start * lanes, min(stop * lanes, listed)):
        if held[row] != shortlist[row] + 1:
            held[row] = shortlist[row] + 1
            source, target = table[shortlist[row] // lanes], y[row // lanes]
            for at in range(0, depth // panels.dtype.block * panels.record_bytes, panels.record_bytes):
                copy_lane(panels, source + at, shortlist[row] % lanes, target + at, row % lanes)
