"""exp, sigmoid, silu and softplus, through the kernels that use them, against double precision."""

import numpy as np

from deltaloom.backends.step import Chunk
from deltaloom.plan import kernels as op
from tests.backends.harness import Net, apply

SIZES = np.concatenate([np.linspace(0, 110, 4001), np.geomspace(1e-30, 3e38, 1000)])
X = np.array([SIZES, -SIZES], np.float32)
EXACT_X = X.astype(np.float64)
EXACT_SIGMOID = np.exp(-np.logaddexp(0, -EXACT_X))


def assert_accurate(actual, exact, floor=1e-37):
    """Within a few units in the last place, but for results so small that they may be flushed."""
    np.testing.assert_array_less(np.abs(actual - exact), 4 * 2.0**-23 * np.abs(exact) + floor)


def softplus(backend, x):
    return apply(backend, op.LOG_DECAY, x=x, rate=np.ones(x.shape[1]), bias=np.zeros(x.shape[1]))


def test_sigmoid_is_accurate_over_the_whole_range(backend):
    assert_accurate(apply(backend, op.SIGMOID, x=X), EXACT_SIGMOID)
    assert_accurate(apply(backend, op.SIGMOID_GATE, x=np.ones_like(X), other=X), EXACT_SIGMOID)


def test_silu_is_accurate_over_the_whole_range(backend):
    actual = apply(backend, op.SILU_GATE, x=np.ones_like(X), other=X)
    assert_accurate(actual, EXACT_X * EXACT_SIGMOID, floor=1e-35)


def test_softplus_is_accurate_over_the_whole_range(backend):
    assert_accurate(softplus(backend, X), np.logaddexp(0, EXACT_X))


def test_sigmoid_and_softplus_reach_their_limits(backend):
    x = np.array([[-np.inf, -3e38, 3e38, np.inf]], np.float32)
    np.testing.assert_allclose(apply(backend, op.SIGMOID, x=x), [[0, 0, 1, 1]], rtol=0, atol=1e-37)
    np.testing.assert_array_equal(softplus(backend, x), np.maximum(x, 0))


def test_a_state_decays_by_an_accurate_exp_which_is_exact_at_both_ends(backend):
    log_decay = np.concatenate([[0, -np.inf, -3e38], -SIZES[::4]]).astype(np.float32)
    heads, net = len(log_decay), Net([[Chunk(0, 1, [0], [0])]])
    widths = {"q": 1, "k": 1, "v": 32 * heads, "beta": heads}
    zeros = {port: net.input(np.zeros((1, width))) for port, width in widths.items()}
    state = net.state("state", np.ones((2, heads, 1, 32), np.float32))
    net(op.DELTA_RULE, "y", **zeros, log_decay=net.input(log_decay[None]), state=state, tiled=0)
    decays = net.run(backend)["state"][0, :, 0, 0]
    assert decays[:3].tolist() == [1, 0, 0]
    assert_accurate(decays, np.exp(log_decay.astype(np.float64)))
