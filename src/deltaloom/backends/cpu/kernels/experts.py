"""A mixture of experts. Its products call the kernels of `matmul` by address, so nothing here knows a weight's type."""

from deltaloom.backends.cpu.isa import Isa
from deltaloom.backends.cpu.kernels.rows import piece_of
from deltaloom.backends.cpu.tiling import EXPERT_COLUMNS, EXPERT_ROWS, MATMUL_WORDS, WIDTH
from deltaloom.backends.cpu.vector.bridge import inline, routine
from deltaloom.backends.cpu.vector.maths import exp, sigmoid
from deltaloom.backends.cpu.vector.threads import address_of, call_kernel, pack_arguments
from deltaloom.backends.cpu.vector.tiles import convert, fma, full, iota, largest, maximum, minimum, where
from deltaloom.backends.cpu.vector.values import F32, I32, I64, Index, Number, Tile, View
from deltaloom.backends.cpu.vector.views import (
    LINE,
    Bytes,
    Bytes2,
    Floats2,
    Ints2,
    absent,
    load,
    load_below,
    prefetch,
    present,
    rows_from,
    rows_of,
    store,
    typed,
)
from deltaloom.plan.kernels import END, EXPERT, FIRST, PLACE, ROW

TAKEN = -(2**31)  # The key under that of every score.
COPY_BYTES = 32  # No row of activations is shorter.


@routine
def route(
    _: None, start: int, stop: int, scratch: Bytes, scores: Floats2, y: Ints2, rows: int, experts: int, active: int
) -> None:
    """An item is a row, whose experts go in PLACE for `sort_routes`. A lone row is sorted here, saving a stage."""
    keys = typed(scratch, I32)
    for row in range(start, stop):
        for at in range(0, experts, WIDTH):
            store(keys, at, _keys(scores[row], at, experts))
        for choice in range(row * active, row * active + active):
            y[choice, PLACE] = expert = _best(keys, experts)
            keys[expert] = TAKEN
    if rows == 1:
        sort_routes(None, scratch, y, rows, experts, active)


@routine
def sort_routes(_: None, scratch: Bytes, y: Ints2, rows: int, experts: int, active: int) -> None:
    """One item: a counting sort."""
    counts = typed(scratch, I32)
    for expert in range(experts):
        counts[expert] = 0
    for choice in range(rows * active):
        counts[y[choice, PLACE]] += 1
    end = 0
    for expert in range(experts):
        first, end = end, end + counts[expert]
        counts[expert] = first
        for place in range(first, end):
            y[place, EXPERT], y[place, FIRST], y[place, END] = expert, first, end
    for choice in range(rows * active):
        expert = y[choice, PLACE]
        y[choice, PLACE], y[counts[expert], ROW] = counts[expert], choice // active
        counts[expert] += 1


@inline
def _keys(scores: View, at: Index, experts: Index) -> Tile:
    """Integers in the order of the scores, so that NaNs have an order too. Adding 0 makes both zeros one."""
    bits = (load_below(scores, at, WIDTH, experts) + 0).bits(I32)
    return where(iota(WIDTH) + at < experts, maximum(bits ^ (bits >> 31 & ~TAKEN), TAKEN + 1), TAKEN)


@routine
def _best(keys: View, experts: int) -> Number:
    peaks = full(TAKEN, WIDTH, 1, I32)
    for at in range(0, experts, WIDTH):
        peaks = maximum(peaks, load(keys, at, WIDTH))
    peak, firsts = largest(peaks), full(experts, WIDTH, 1, I32)
    for at in range(0, experts, WIDTH):
        firsts = minimum(firsts, where(load(keys, at, WIDTH) >= peak, iota(WIDTH) + at, experts))
    return -largest(-firsts)


@routine
def expert_matmul(
    isa: Isa,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Bytes2,
    weight: Bytes2,
    gate_x: Bytes2,
    gate_weight: Bytes2,
    routes: Ints2,
    y: Floats2,
    width: int,
    depth: int,
    routed: int,
    few: int,
    many: int,
    gate_few: int,
    gate_many: int,
) -> None:
    """`few` and `many` are the addresses of the matrix's `matmul` and of its product for many rows.

    There is an item for each route and strip of columns, so that their number is known before the routes are. An
    expert's items come together, and each strip goes to one of them, with all of the expert's routes.
    """
    strip = isa.panel * isa.streaming.streams
    strips = (width + strip - 1) // strip
    gate = rows_of(typed(scratch, F32), width) if present(gate_weight) else absent()
    scratch += 4 * EXPERT_ROWS * width
    words = typed(scratch + 4 * EXPERT_ROWS * depth, I64)
    while start < stop:
        run = routes[start // strips]
        first, count, last = run[FIRST], run[END] - run[FIRST], min(stop, run[END] * strips)
        column = (start - first * strips + count - 1) // count * strip
        columns = min((last - first * strips + count - 1) // count * strip, width) - column
        panel, start = (run[EXPERT] * width + column) // isa.panel, last
        for at in range(first, first + count if columns > 0 else first, EXPERT_ROWS):
            shape = min(EXPERT_ROWS, first + count - at), columns, depth
            if present(gate_weight):
                inputs = _gather(isa, scratch, gate_x, routes, at, shape[0], routed, gate_weight[panel])
                multiply(isa, gate_few, gate_many, words, inputs, rows_from(gate_weight, panel), absent(), gate, shape)
            inputs = _gather(isa, scratch, x, routes, at, shape[0], routed, weight[panel])
            multiply(isa, few, many, words, inputs, rows_from(weight, panel), gate, rows_from(y, at) + column, shape)


@routine
def _gather(isa: Isa, scratch: View, x: View, routes: View, first: int, count: int, routed: int, panel: View) -> View:
    """Copies the inputs of some routes side by side, while the first of their weights arrive."""
    for line in range(0, isa.streaming.prefetch_bytes, LINE):
        prefetch(panel, line)
    nbytes = _stride(x)
    inputs = rows_of(scratch, nbytes)
    for row in range(count):
        source = x[first + row if routed else routes[first + row, ROW]]
        for at in range(0, nbytes - COPY_BYTES, COPY_BYTES):
            store(inputs[row], at, load(source, at, COPY_BYTES))
        store(inputs[row], nbytes - COPY_BYTES, load(source, nbytes - COPY_BYTES, COPY_BYTES))
    return inputs


@routine
def multiply(
    isa: Isa, few: int, many: int, words: View, x: View, weight: View, gate: View, y: View, shape: tuple[int, int, int]
) -> None:
    """Runs all items of a product. `words` has room for its arguments, and then for its scratch."""
    rows, width, depth = shape
    items = (width + isa.panel - 1) // isa.panel
    pack_arguments(words, x, weight, absent(), gate, y, rows, width, depth)
    if rows <= isa.streaming.most_rows:
        many, items = few, (items + isa.streaming.streams - 1) // isa.streaming.streams
    call_kernel(many, address_of(words), 0, items, address_of(words + MATMUL_WORDS))


@inline
def _stride(matrix: View) -> Number:
    return matrix.strides[0]


@routine
def mix_experts(
    _: None,
    start: int,
    stop: int,
    scratch: Bytes,
    x: Floats2,
    scores: Floats2,
    routes: Ints2,
    shared: Floats2,
    shared_gate: Floats2,
    residual: Floats2,
    y: Floats2,
    width: int,
    active: int,
    pieces: int,
) -> None:
    """An item is one of the `pieces` of a row."""
    weights = typed(scratch, F32)
    for item in range(start, stop):
        row, first, end = piece_of(item, pieces, width // EXPERT_COLUMNS)
        choices = rows_from(routes, row * active)
        write_shares(scores[row], routes, choices, weights, active)
        share = sigmoid(shared_gate[row, 0])
        for at in range(first * EXPERT_COLUMNS, end * EXPERT_COLUMNS, EXPERT_COLUMNS):
            value = load(shared[row], at, EXPERT_COLUMNS) * share
            for rank in range(active):
                value = fma(load(x[choices[rank, PLACE]], at, EXPERT_COLUMNS), weights[rank], value)
            store(y[row], at, value + load(residual[row], at, EXPERT_COLUMNS))


@routine
def write_shares(scores: View, routes: View, choices: View, shares: View, active: int) -> None:
    """The softmax of the scores that one row chose."""
    best, mass = scores[routes[choices[0, PLACE], EXPERT]], convert(0, F32)
    for rank in range(active):
        shares[rank] = exp(scores[routes[choices[rank, PLACE], EXPERT]] - best)
        mass += shares[rank]
    for rank in range(active):
        shares[rank] /= mass
