"""Cross-entropy. An item is a row of logits."""

from deltaloom.backends.cpu.kernels.training.rows import log_sum_exp
from deltaloom.backends.cpu.tiling import WIDTH
from deltaloom.backends.cpu.vector.bridge import routine
from deltaloom.backends.cpu.vector.maths import exp
from deltaloom.backends.cpu.vector.views import Floats, Floats2, Ints, load_below, store_below


@routine
def cross_entropy(_: None, start: int, stop: int, x: Floats2, targets: Ints, y: Floats, vocab: int) -> None:
    for row in range(start, stop):
        y[row] = log_sum_exp(x[row], vocab, 1.0) - x[row, targets[row]]


@routine
def cross_entropy_dx(
    _: None, start: int, stop: int, x: Floats2, targets: Ints, y: Floats, dy: Floats, dx: Floats2, vocab: int
) -> None:
    """`dx` may be `x`."""
    for row in range(start, stop):
        log_sum, weight = x[row, targets[row]] + y[row], dy[row]
        for at in range(0, vocab, WIDTH):
            store_below(dx[row], at, exp(load_below(x[row], at, WIDTH, vocab) - log_sum) * weight, vocab)
        dx[row, targets[row]] -= weight
