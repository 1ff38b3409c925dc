"""The delta rule over whole sequences, and its gradients, an interval of rows at a time.

With the error e = v - a S^T k, a row makes S = a S + beta k e^T. Backwards, with D the gradient of that S:

    D += q dy^T;  du = D^T k;  dv = beta du;  dq = S dy;  dk = beta (D e - a S_before du);  D = a (D - k dv^T)

S and D change only by outer products, so four sweeps give everything without a state for each row: S for e and D for
du, in strips of value columns; then each again in strips of key columns, for dq and dk. No sweep sums across lanes.
The decay's gradient is <D, S> before the row, which differs from that of the next row by dy . y - dv . v.

An interval is copied to scratch, between two rows that change nothing, so that no sweep has a special first or last
turn. A sequence starts with a decay of zero.
"""

from deltaloom.backends.cpu.kernels.delta import BETA, DECAY, value_head
from deltaloom.backends.cpu.kernels.rows import fill_row
from deltaloom.backends.cpu.kernels.training.products import turn
from deltaloom.backends.cpu.kernels.training.rows import copy_rows, dot
from deltaloom.backends.cpu.panels import FloatTiling
from deltaloom.backends.cpu.tiling import STRIP, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp
from deltaloom.backends.cpu.vector.tiles import convert, fma, full
from deltaloom.backends.cpu.vector.values import F32, Index, Tile, View, Views
from deltaloom.backends.cpu.vector.views import Bytes, Floats2, Floats4, Ints, load, rows_from, rows_of, store, typed

Tiles = tuple[Tile, ...]
Shape = tuple[int, int, int]  # An interval's rows, then key_dim and value_dim.


@routine
def delta_scan(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    log_decay: Floats2,
    beta: Floats2,
    positions: Ints,
    states: Floats4,
    y: Floats2,
    rows: int,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    tiled: int,
    interval: int,
) -> None:
    """An item is a value head."""
    own, rest = _interval(typed(scratch, F32), interval, key_dim, value_dim)
    out, last = rows_of(rest, value_dim), rows_of(rest + (interval + 2) * value_dim, value_dim)
    for item in range(start, stop):
        key_head = item % key_heads
        head = value_head(key_head, item // key_heads, key_heads, value_heads, tiled)
        inputs = q + key_head * key_dim, k + key_head * key_dim, v + head * value_dim, log_decay + head, beta + head
        fill_row(states[0, head, 0], key_dim * value_dim, 0.0)
        for first in range(0, rows, interval):
            shape, kept = (min(interval, rows - first), key_dim, value_dim), first // interval
            _fetch(inputs, positions, first, own, shape)
            _errors(states[kept, head], states[kept + 1, head] if first + interval < rows else last, own, out, shape)
            copy_rows(rows_from(out, 1), rows_from(y, first) + head * value_dim, shape[0], value_dim)


@routine
def delta_scan_dx(
    tiling: FloatTiling,
    start: int,
    stop: int,
    scratch: Bytes,
    q: Floats2,
    k: Floats2,
    v: Floats2,
    log_decay: Floats2,
    beta: Floats2,
    positions: Ints,
    states: Floats4,
    y: Floats2,
    dy: Floats2,
    dq: Floats2,
    dk: Floats2,
    dv: Floats2,
    dlog_decay: Floats2,
    dbeta: Floats2,
    rows: int,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    tiled: int,
    interval: int,
) -> None:
    """An item is a key head, with the value heads that add to its gradients."""
    own, rest = _interval(typed(scratch, F32), interval, key_dim, value_dim)
    errors, padded = own[2], interval + 2
    own_dy, du = rows_of(rest, value_dim), rows_of(rest + padded * value_dim, value_dim)
    own_dq, own_dk = rows_of(du[padded], key_dim), rows_of(du[padded] + padded * key_dim, key_dim)
    later, earlier = rows_of(own_dk[padded], value_dim), rows_of(own_dk[padded] + key_dim * value_dim, value_dim)
    for key_head in range(start, stop):
        for member in range(value_heads // key_heads):
            head = value_head(key_head, member, key_heads, value_heads, tiled)
            keyed, valued = key_head * key_dim, head * value_dim
            inputs = q + keyed, k + keyed, v + valued, log_decay + head, beta + head
            fill_row(later[0], key_dim * value_dim, 0.0)
            overlap = convert(0, F32)
            for first in range((rows - 1) // interval * interval, -1, -interval):
                count, state = min(interval, rows - first), states[first // interval, head]
                shape = count, key_dim, value_dim
                _fetch(inputs, positions, first, own, shape)
                _pad(rows_from(dy, first) + valued, own_dy, count, value_dim)
                _errors(state, earlier, own, du, shape)
                _updates_gradients(later, earlier, own, own_dy, du, shape)
                _keys_gradients(tiling, state, later, own, own_dy, du, own_dq, own_dk, shape)
                for row in range(first + count - 1, first - 1, -1):
                    at = row - first + 1
                    _add_scaled(own_dq[at], 1.0, dq[row] + keyed, key_dim, member > 0)
                    _add_scaled(own_dk[at], 1.0, dk[row] + keyed, key_dim, member > 0)
                    _add_scaled(du[at], beta[row, head], dv[row] + valued, value_dim, False)
                    dbeta[row, head] = dot(du[at], errors[at], value_dim)
                    read, written = dot(own_dy[at], y[row] + valued, value_dim), dot(du[at], v[row] + valued, value_dim)
                    overlap = overlap + (read - beta[row, head] * written) if positions[row] else convert(0, F32)
                    dlog_decay[row, head] = overlap
                overlap = dot(earlier[0], state[0], key_dim * value_dim)  # Afresh, so that rounding does not build up.
                later, earlier = earlier, later


@routine
def _interval(scratch: View, interval: int, key_dim: int, value_dim: int) -> tuple[Views, View]:
    """Room for q, k, v, the gates and a strip of cells; and the scratch that is left."""
    padded, cells = interval + 2, rows_of(scratch, STRIP)
    q = rows_of(cells[max(key_dim, value_dim)], key_dim)
    k = rows_from(q, padded)
    v = rows_of(k[padded], value_dim)
    gates = rows_of(v[padded], WIDTH)
    return (q, k, v, gates, cells), gates[padded]


@routine
def _fetch(inputs: Views, positions: View, first: int, own: Views, shape: Shape) -> None:
    q, k, v, log_decay, beta = inputs
    count, key_dim, value_dim = shape
    _pad(rows_from(q, first), own[0], count, key_dim)
    _pad(rows_from(k, first), own[1], count, key_dim)
    _pad(rows_from(v, first), own[2], count, value_dim)
    gates = own[3]
    for row in range(first, first + count):
        gates[row - first + 1, DECAY] = exp(log_decay[row, 0]) if positions[row] else 0
        gates[row - first + 1, BETA] = beta[row, 0]
    for at in 0, count + 1:
        gates[at, DECAY], gates[at, BETA] = 1, 0


@routine
def _pad(x: View, y: View, count: int, dim: int) -> None:
    fill_row(y[0], dim, 0.0)
    copy_rows(x, rows_from(y, 1), count, dim)
    fill_row(y[count + 1], dim, 0.0)


@routine
def _errors(before: View, after: View, own: Views, y: View, shape: Shape) -> None:
    """Runs the rule from one state to the next, leaving the errors in the place of v."""
    q, k, v, gates, cells = own
    count, key_dim, value_dim = shape
    for column in range(0, value_dim, STRIP):
        copy_rows(before + column, cells, key_dim, STRIP)
        recalled = full(0, STRIP)
        for t in range(count + 1):
            error = load(v[t], column, STRIP) - recalled * gates[t, DECAY]
            update = error * gates[t, BETA]
            read, recalled = _sweep(cells, key_dim, gates[t, DECAY], (k[t],), (update,), (q[t], k[t + 1]))
            store(v[t], column, error)
            store(y[t], column, read)
        copy_rows(cells, after + column, key_dim, STRIP)


@routine
def _updates_gradients(later: View, earlier: View, own: Views, dy: View, du: View, shape: Shape) -> None:
    """Takes D from the interval's end to its start."""
    q, k, _, gates, cells = own
    count, key_dim, value_dim = shape
    fill_row(du[count + 1], value_dim, 0.0)
    for column in range(0, value_dim, STRIP):
        copy_rows(later + column, cells, key_dim, STRIP)
        for t in range(count, -1, -1):
            changes = load(du[t + 1], column, STRIP) * _recall(gates[t + 1]), load(dy[t], column, STRIP)
            (dupdate,) = _sweep(cells, key_dim, gates[t + 1, DECAY], (k[t + 1], q[t]), changes, (k[t],))
            store(du[t], column, dupdate)
        copy_rows(cells, earlier + column, key_dim, STRIP)


@routine
def _keys_gradients(
    tiling: FloatTiling, state: View, later: View, own: Views, dy: View, du: View, dq: View, dk: View, shape: Shape
) -> None:
    q, k, errors, gates, cells = own
    count, key_dim, value_dim = shape
    for column in range(0, key_dim, STRIP):
        turn(tiling, rows_from(state, column), cells, STRIP, value_dim)
        for t in range(count + 1):
            key = load(k[t], column, STRIP) * gates[t, BETA]
            by_dy, by_du = _sweep(cells, value_dim, gates[t, DECAY], (errors[t],), (key,), (dy[t], du[t + 1]))
            store(dq[t], column, by_dy)
            store(dk[t + 1], column, by_du * _recall(gates[t + 1]))
        turn(tiling, rows_from(later, column), cells, STRIP, value_dim)
        for t in range(count, 0, -1):
            changes = load(k[t + 1], column, STRIP) * _recall(gates[t + 1]), load(q[t], column, STRIP)
            (by_error,) = _sweep(cells, value_dim, gates[t + 1, DECAY], (du[t + 1], dy[t]), changes, (errors[t],))
            store(dk[t], column, fma(by_error, gates[t, BETA], load(dk[t], column, STRIP)))


@inline
def _recall(gates: View) -> Tile:
    """How a row's update changes with what the state recalls for its key."""
    slope: Tile = -gates[DECAY] * gates[BETA]
    return slope


@routine
def _sweep(cells: View, rows: int, decay: float, lefts: Views, rights: Tiles, readers: Views) -> Tiles:
    """cells = decay * cells + the outer product of each left and right. Returns each reader @ cells."""
    reads = _zeros(readers)
    for row in range(rows):
        reads = _sweep_row(cells, row, decay, lefts, rights, readers, reads)
    return reads


@inline
def _zeros(readers: Views) -> Tiles:
    return tuple(full(0, STRIP) for _ in readers)


@inline
def _sweep_row(
    cells: View, row: Index, decay: float, lefts: Views, rights: Tiles, readers: Views, reads: Tiles
) -> Tiles:
    cell = load(cells[row], 0, STRIP) * decay
    for left, right in zip(lefts, rights, strict=True):
        cell = fma(right, left[row], cell)
    store(cells[row], 0, cell)
    return tuple(fma(cell, reader[row], read) for reader, read in zip(readers, reads, strict=True))


@routine
def _add_scaled(x: View, factor: float, y: View, dim: int, adds: bool) -> None:
    for at in range(0, dim, WIDTH):
        store(y, at, fma(load(x, at, WIDTH), factor, load(y, at, WIDTH) if adds else full(0, WIDTH)))
