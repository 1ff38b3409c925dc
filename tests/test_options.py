from pathlib import Path

import numpy as np
import pytest

from deltaloom.errors import OptionError, RequestError
from deltaloom.options import EngineOptions, GenerationOptions
from deltaloom.options.checks import check_options
from deltaloom.options.text import size_text


def test_values_become_plain_types_and_none_means_unset():
    given = {"temperature": 1, "top_k": np.int64(3), "stop": "x", "seed": None, "logit_bias": {np.int32(1): 2}}
    checked = check_options(GenerationOptions, given, RequestError)
    assert repr(checked) == repr({"temperature": 1.0, "top_k": 3, "stop": ["x"], "logit_bias": {1: 2.0}})
    assert check_options(EngineOptions, {"chat_template": "a"}, OptionError) == {"chat_template": Path("a")}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), 1e39, 10**400, "1", True]),
        ("top_k", [-1, 1.5]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [2]),
        ("repetition_penalty", [0, 1e-50]),
        ("frequency_penalty", [float("nan"), -1e38]),
        ("logit_bias", [[1], {"a": 1}, {-1: 1}, {1: float("inf")}]),
        ("seed", [1.5, "1"]),
        ("max_tokens", [-1, 2.0]),
        ("stop", ["", ["a", ""], [1], 3]),
        ("ignore_eos", ["no"]),
        ("temprature", [1]),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name):
            check_options(GenerationOptions, {name: value}, RequestError)


@pytest.mark.parametrize("given", [{"device": "gpu"}, {"threads": 0}, {"slots": 10**6}, {"quant": 4}, {"context": 0}])
def test_a_bad_engine_option_is_refused_by_name(given):
    with pytest.raises(OptionError, match=f"{min(given)} must be"):
        check_options(EngineOptions, given, OptionError)


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [("6G", 6 << 30), ("512m", 512 << 20), ("1.5GiB", 3 << 29), ("2 TB", 2 << 40), ("4096", 4096), (np.int64(7), 7)],
)
def test_a_size_becomes_bytes(given, nbytes):
    checked = check_options(EngineOptions, {"memory": given, "cache_size": given}, OptionError)
    assert repr(checked) == repr({"memory": nbytes, "cache_size": nbytes})


@pytest.mark.parametrize("given", ["", "G", "-1G", "0M", "6X", "1e9", "nan", "9" * 400, 1.5, True, 0, [1]])
def test_a_bad_size_is_refused(given):
    with pytest.raises(OptionError, match="memory must be a size"):
        check_options(EngineOptions, {"memory": given}, OptionError)


@pytest.mark.parametrize("nbytes", [2**20 + 1, 2**30 - 1, 2**30, 17 * 2**30 + 12345])
def test_the_text_of_a_size_reads_back_rounded_as_asked(nbytes):
    low, high = (
        check_options(EngineOptions, {"memory": size_text(nbytes, up=up)}, OptionError) for up in (False, True)
    )
    assert low["memory"] <= nbytes <= high["memory"] <= low["memory"] + 11 * 2**20
