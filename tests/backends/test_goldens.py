"""The recurrent kernels against results recorded from vLLM's, whose states have their last two axes swapped."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from deltaloom.backends.step import Chunk
from deltaloom.plan import kernels as op
from tests.backends.harness import Net, single_chunks
from tests.formats.files import SHARED

GOLDENS = SHARED / "goldens"

pytestmark = pytest.mark.skipif(not GOLDENS.is_dir(), reason="needs vLLM's recorded results")


def golden(name):
    manifest = json.loads((GOLDENS / name / "manifest.json").read_text("utf-8"))
    arrays = {key: np.load(GOLDENS / name / tensor["file"]) for key, tensor in manifest["tensors"].items()}
    return SimpleNamespace(**manifest["args"] | arrays, tolerance=manifest["tol"])


def sequences(lengths, resumed=None):
    positions = [1] * len(lengths) if resumed is None else resumed.tolist()
    return Net([[Chunk(slot, positions[slot], [0] * rows, [0]) for slot, rows in enumerate(lengths)]])


def rows(net, values):
    return net.input(values.reshape(len(values), -1))


def state(net, name, values):
    return net.state(name, np.concatenate([values, values[:1]]).swapaxes(-1, -2))


def check(results, case, **states):
    np.testing.assert_allclose(results["y"][0, :-1].reshape(case.out.shape), case.out, **case.tolerance)
    for name, expected in states.items():
        np.testing.assert_allclose(results[name][:-1].swapaxes(-1, -2), expected, **case.tolerance)


@pytest.mark.parametrize("name", ["causal_conv1d_fwd_f32_realdims", "causal_conv1d_update_f32_realdims"])
def test_the_convolution_gives_vllms_output_and_window(any_backend, name):
    case = golden(name)
    net = sequences(case.seqlens, case.has_initial_state) if "fwd" in name else sequences([1] * case.batch)
    window = state(net, "window", case.conv_state_in)
    net(op.CAUSAL_CONV, "y", x=rows(net, case.x), weight=net.weight(case.weight), window=window)
    check(net.run(any_backend), case, window=case.conv_state_out)


@pytest.mark.parametrize("name", ["gdn_prefill_f32_small", "gdn_prefill_f32_realdims"])
def test_the_delta_rule_gives_vllms_prefill(any_backend, name):
    case = golden(name)
    net = sequences(case.seqlens)
    inputs = {"q": case.q * case.scale, "k": case.k, "v": case.v, "log_decay": case.g, "beta": case.beta}
    ports = {port: rows(net, values) for port, values in inputs.items()}
    net(op.DELTA_RULE, "y", **ports, state=state(net, "state", case.state_in), tiled=0)
    check(net.run(any_backend), case, state=case.state_out)


@pytest.mark.parametrize("name", ["gdn_decode_f32_small", "gdn_decode_f32_realdims"])
def test_the_norms_gates_and_delta_rule_give_vllms_decode(any_backend, name):
    case = golden(name)
    net = sequences([1] * case.batch)
    rate, bias = net.weight(-np.exp(case.A_log)), net.weight(case.dt_bias)
    ports = {
        "q": net(op.L2_NORM, x=rows(net, case.q), dim=case.Dk, scale=case.scale),
        "k": net(op.L2_NORM, x=rows(net, case.k), dim=case.Dk, scale=1.0),
        "v": rows(net, case.v),
        "log_decay": net(op.LOG_DECAY, x=rows(net, case.a), rate=rate, bias=bias),
        "beta": net(op.SIGMOID, x=rows(net, case.b)),
    }
    net(op.DELTA_RULE, "y", **ports, state=state(net, "state", case.state_in), tiled=0)
    check(net.run(any_backend), case, state=case.state_out)


def test_the_gated_norm_gives_vllms(any_backend):
    case = golden("rmsnorm_gated_f32_realdims_silu")
    net = Net(single_chunks(len(case.x)))
    normed = net(op.RMS_NORM, x=rows(net, case.x), weight=net.weight(case.weight), eps=case.eps)
    net(op.SILU_GATE, "y", x=normed, other=rows(net, case.gate))
    check(net.run(any_backend), case)
