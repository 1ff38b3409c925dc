"""The two public functions, against the reference back end."""

from concurrent.futures import Future

import numpy as np
import pytest

from deltaloom import RequestError
from deltaloom.backends.reference import recurrent
from deltaloom.backends.vulkan.device import Gpu
from deltaloom.gpu import causal_conv_step, gated_delta_step, to_gpu

STEPS = 1000
# One sequence that has all the rows, and goes on from its state.
TABLES = np.ones(STEPS, np.int32), np.array([[0, STEPS]]), np.array([0]), np.zeros((1, 4), np.int32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-6 * np.abs(expected).max())


def test_the_delta_rule_matches_the_reference_over_1000_steps_in_place():
    heads, key_dim, value_dim = 3, 48, 20
    q, k = normal(0, 2, STEPS, heads, key_dim) * np.float32(key_dim**-0.5)
    v, initial = normal(1, STEPS, heads, value_dim), normal(2, 1, heads, key_dim, value_dim)
    g, beta = -0.05 * np.abs(normal(3, STEPS, heads)), np.abs(np.tanh(normal(4, STEPS, heads)))
    state = to_gpu(initial[0])
    ys = [gated_delta_step(to_gpu(query), *rest, state) for query, *rest in zip(q, k, v, g, beta, strict=True)]
    rows = (values.reshape(STEPS, -1) for values in (q, k, v, g, beta))
    expected = recurrent.delta_rule(*rows, *TABLES, initial, None, None, None, tiled=0, key_heads=heads)
    assert_close(np.stack([y.numpy() for y in ys]), expected.reshape(v.shape))
    assert_close(state.numpy(), initial[0])


def test_the_convolution_matches_the_reference_over_1000_steps_in_place():
    x, initial, weight = normal(0, STEPS, 70), normal(1, 70, 4), normal(2, 70, 4)
    window, taps = to_gpu(initial), to_gpu(weight)
    ys = [causal_conv_step(row, window, taps) for row in x]
    assert_close(
        np.stack([y.numpy() for y in ys]), recurrent.causal_conv(x, weight, *TABLES, initial.T[None, 1:], None)
    )
    np.testing.assert_array_equal(window.numpy(), x[-4:].T)


def test_bad_operands_are_refused_and_change_nothing():
    window, vector = to_gpu(np.ones((3, 4))), np.ones(3)
    with pytest.raises(RequestError, match="must be a GpuArray"):
        causal_conv_step(vector, np.ones((3, 4)), window)
    with pytest.raises(RequestError, match=r"weight must have the shape \[3, 4\], not \[4, 3\]"):
        causal_conv_step(vector, window, np.ones((4, 3)))
    with pytest.raises(RequestError, match="cannot be the weight"):
        causal_conv_step(vector, window, window)
    with pytest.raises(RequestError, match=r"state must have the shape \[heads, K, V\]"):
        gated_delta_step(*[vector] * 5, window)
    with pytest.raises(RequestError, match="multiple of 4"):
        gated_delta_step(*[vector] * 5, to_gpu(np.ones((3, 4, 5))))
    assert (window.numpy() == 1).all()


def test_oversized_operands_are_refused_and_leave_the_gpu_working():
    heads, channels = np.ones((65_536, 1)), np.ones(64 * 65_535 + 1, np.float32)
    with pytest.raises(RequestError, match="at most 65535 heads"):
        gated_delta_step(heads, heads, heads.repeat(4, 1), heads[:, 0], heads[:, 0], to_gpu(np.ones((65_536, 1, 4))))
    with pytest.raises(RequestError, match="at most 4194240 channels"):
        causal_conv_step(channels, to_gpu(channels[:, None]), channels[:, None])
    with pytest.raises(RequestError, match="at most 4294967295 elements"):
        to_gpu(np.broadcast_to(np.float32(0), 2**32))
    assert to_gpu([1, 2]).numpy().tolist() == [1, 2]


def test_an_array_of_several_pieces_comes_back_whole():
    values = normal(0, 2_500_000)
    np.testing.assert_array_equal(to_gpu(values).numpy(), values)


def test_an_interrupted_read_does_not_spoil_the_next():
    def interrupt(*_):
        raise KeyboardInterrupt

    def fetch(*arguments):
        patch.setattr(Future, "result", interrupt)
        return original(*arguments)

    first, second, original = to_gpu([1, 2]), to_gpu([3, 4]), Gpu.fetch
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Gpu, "fetch", fetch)
        first.numpy()
    assert second.numpy().tolist() == [3, 4]
