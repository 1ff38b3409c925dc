"""The one suite that every back end passes: each kernel against the reference, in its outputs and final states."""

from functools import cache

import numpy as np
import pytest

from deltaloom.formats.dtypes import WEIGHT_TYPES
from deltaloom.plan import kernels as op
from deltaloom.plan.contract import KernelSpec
from tests.backends.cases import CHAINS, SINGLE_KERNELS, coded_pages, paged_state, seeded_matrix
from tests.backends.harness import Net, apply, assert_same_bits, reference, single_chunks

CASES = {case.name: case for case in (*SINGLE_KERNELS, *CHAINS)}


@cache
def prepared(name):
    net = CASES[name].net()
    return net, net.run(reference)


def test_every_kernel_has_a_case_of_its_own_in_every_type():
    specs = [spec for spec in vars(op).values() if isinstance(spec, KernelSpec)]
    plans = [prepared(case.name)[0].plan() for case in SINGLE_KERNELS]
    covered = {(step.kernel, plan.dtype(step)) for plan in plans for step in plan.steps}
    assert covered == {(spec, dtype) for spec in specs for dtype in spec.dtypes}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_final_states_match_the_reference(backend, name):
    assert_matches_the_reference(backend, name)


def assert_matches_the_reference(backend, name):
    net, expected = prepared(name)
    for buffer, actual in net.run(backend).items():
        if actual.dtype == np.float32 and actual.size:
            tolerance = CASES[name].tolerance * np.abs(expected[buffer][np.isfinite(expected[buffer])]).max()
            assert 0 < tolerance < np.inf
            np.testing.assert_allclose(actual, expected[buffer], rtol=0, atol=tolerance, err_msg=buffer)
        else:
            np.testing.assert_array_equal(actual, expected[buffer], buffer)


@pytest.mark.parametrize("name", [case.name for case in CHAINS])
def test_fusing_changes_no_bit(backend, name):
    unfused = CASES[name].net(exposed=True).run(backend)
    for buffer, actual in prepared(name)[0].run(backend).items():
        assert_same_bits(actual, unfused[buffer], buffer)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_activation_function_passes_nan_on(any_backend):
    x, ones = np.array([[np.nan, 1]], np.float32), np.ones((1, 2), np.float32)
    results = [
        apply(any_backend, op.SIGMOID, x=x),
        apply(any_backend, op.SIGMOID_GATE, x=ones, other=x),
        apply(any_backend, op.SILU_GATE, x=ones, other=x),
        apply(any_backend, op.LOG_DECAY, x=x, rate=ones[0], bias=ones[0]),
    ]
    assert np.isnan(results).tolist() == [[[True, False]]] * 4


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_a_nan_spoils_its_own_row_of_a_product_and_no_other(any_backend, dtype):
    net = Net(single_chunks(3, 15))
    x = net.normal(net.rows, 512)
    x[1, 3] = x[4, 300] = np.nan
    net(op.MATMUL, "y", x=net.input(x), weight=net.weight(seeded_matrix(net, dtype, 5, 512)))
    for y, rows in zip(net.run(any_backend)["y"], (3, 15), strict=True):
        assert np.isnan(y[:rows]).tolist() == [[row == 1] * 5 for row in range(rows)]


def first_token_in_q8(backend, x):
    """The results for one token whose key and value are both x."""
    net = Net(single_chunks(1))
    k, v = (net.input(np.float32([x])) for _ in "kv")
    net(op.ATTENTION_Q8, "y", skipped=0, q=net.input(len(x)), k=k, v=v, **coded_pages(net, 1, len(x)))
    return {name: result[0, 0].ravel() for name, result in net.run(backend).items()}


def test_each_block_of_q8_has_its_own_scale_and_rounds_ties_to_even(any_backend):
    steps, codes = np.resize([-127, 0.5, 1.5, -2.5, 3.4, 100.6], 32), np.resize([-127, 0, 2, -2, 3, 101], 32)
    infinite = np.resize([1e5, -np.inf], 32)
    results = first_token_in_q8(any_backend, [*steps * 8, *steps / 1024, *steps * 0, *infinite])
    for name, scales in ("keys", "key_scales"), ("values", "value_scales"):
        assert results[scales].tolist() == [8, 1 / 1024, 0, 516]
        assert results[name].tolist() == [*codes, *codes, *codes * 0, *127 * np.sign(infinite)]
    np.testing.assert_array_equal(results["y"], results["values"] * np.repeat([8, 1 / 1024, 0, 516], 32))


def test_q8_passes_nan_on(any_backend):
    results = first_token_in_q8(any_backend, np.where(np.arange(64) == 37, np.nan, 1))
    assert np.isnan(results["value_scales"]).tolist() == [False, True]
    assert np.isnan(results["y"]).all()


def test_keys_and_values_too_large_for_a_page_are_clipped(any_backend):
    net = Net(single_chunks(1))
    large = np.resize(np.float32([1e5, -np.inf]), (1, 32))
    pages = {name: paged_state(net, name, 1, 32) for name in ("keys", "values")}
    net(op.ATTENTION, "y", skipped=0, q=net.input(32), k=net.input(large), v=net.input(large), **pages)
    results = net.run(any_backend)
    for stored in results["y"][0, 0], results["keys"][0, 0, 0], results["values"][0, 0, 0]:
        np.testing.assert_array_equal(stored, np.sign(large[0]) * op.HALF_MAX)
