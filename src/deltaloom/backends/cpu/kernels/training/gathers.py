"""The gradients of kernels that pick rows or columns: each goes back where its value came from."""

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.kernels.experts import write_shares
from deltaloom.backends.cpu.kernels.training.elements import activation
from deltaloom.backends.cpu.kernels.training.rows import dot
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.tiles import convert, full
from deltaloom.backends.cpu.vector.values import F32, Operand, View
from deltaloom.backends.cpu.vector.views import (
    Bytes,
    Bytes2,
    Floats2,
    Ints,
    Ints2,
    load,
    load_below,
    present,
    rows_from,
    store,
    store_below,
    typed,
)
from deltaloom.plan.kernels import EXPERT, PLACE


@routine
def embed_dtable(isa: Isa, start: int, stop: int, tokens: Ints, dy: Floats2, dtable: Bytes2, rows: int) -> None:
    """An item is a column, since rows may share a token."""
    for row in range(rows):
        lane = typed(dtable[tokens[row] // isa.panel], F32) + tokens[row] % isa.panel
        for column in range(start, stop):
            lane[column * isa.panel] += dy[row, column]


@routine
def take_rows_dx(
    _: None, start: int, stop: int, output_rows: Ints, dy: Floats2, dx: Floats2, outputs: int, width: int
) -> None:
    """An item is WIDTH columns."""
    for output in range(outputs):
        sums = dx[output_rows[output]]
        for at in range(start * WIDTH, stop * WIDTH, WIDTH):
            store_below(sums, at, load_below(sums, at, WIDTH, width) + load_below(dy[output], at, WIDTH, width), width)


@routine
def slice_dx(
    _: None,
    start: int,
    stop: int,
    dy: Floats2,
    residual: Floats2,
    dx: Floats2,
    groups: int,
    period: int,
    offset: int,
    dim: int,
) -> None:
    """An item is a row."""
    for row in range(start, stop):
        for at in range(0, groups * period, WIDTH):
            rest = load_below(residual[row], at, WIDTH, groups * period) if present(residual) else full(0, WIDTH)
            store_below(dx[row], at, rest, groups * period)
        for group in range(groups):
            source, target = dy[row] + group * dim, dx[row] + group * period + offset
            for at in range(0, dim, WIDTH):
                store_below(target, at, load_below(source, at, WIDTH, dim) + load_below(target, at, WIDTH, dim), dim)


@routine
def mix_experts_dx(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    scores: Floats2,
    shared: Floats2,
    shared_gate: Floats2,
    routes: Ints2,
    dy: Floats2,
    dx: Floats2,
    dscores: Floats2,
    dshared: Floats2,
    dshared_gate: Floats2,
    width: int,
    experts: int,
    active: int,
) -> None:
    """An item is a row."""
    shares = typed(scratch, F32)
    dshares = shares + active
    for row in range(start, stop):
        choices, mean = rows_from(routes, row * active), convert(0, F32)
        write_shares(scores[row], routes, choices, shares, active)
        for rank in range(active):
            dshares[rank] = dot(dy[row], x[choices[rank, PLACE]], width)
            mean += shares[rank] * dshares[rank]
            _scaled(dy[row], shares[rank], dx[choices[rank, PLACE]], width)
        for expert in range(experts):
            dscores[row, expert] = 0
        for rank in range(active):
            dscores[row, routes[choices[rank, PLACE], EXPERT]] = shares[rank] * (dshares[rank] - mean)
        share, slope = activation("sigmoid", shared_gate[row, 0])
        dshared_gate[row, 0] = slope * dot(dy[row], shared[row], width)
        _scaled(dy[row], share, dshared[row], width)


@routine
def _scaled(x: View, factor: Operand, y: View, dim: int) -> None:
    for at in range(0, dim, WIDTH):
        store(y, at, load(x, at, WIDTH) * factor)
