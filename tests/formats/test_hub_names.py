"""Which file a tag picks. llama.cpp's `-hf` takes the first that has the tag and then a dot or a dash."""

import pytest

from deltaloom.formats.hub.names import choose_gguf
from deltaloom.formats.locate import hub_name


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("Q4_K_M", "m-Q4_K_M-imat.gguf", ["m-Q8_0-imat.gguf"]),
        (None, "m-Q4_K_M-imat.gguf", ["m-Q8_0.gguf"]),
        ("Q4_K_M", "long-name-Q4_K_M.gguf", ["m-Q4_K_M-v2.gguf"]),
        ("m-Q4_K_M.gguf", None, ["m-Q4_K_M-v2.gguf"]),
        ("BF16", None, ["m-BF16-Q4_K_M.gguf", "m.bf16.IQ2_S-imat.gguf", "m-BF16-GGUF/Q8_0.gguf"]),
        ("BF16", "m-BF16-BF16-v2.gguf", ["m-BF16-Q8_0-v2.gguf"]),
        ("Q6_K", None, ["m-Q6_K_L.gguf"]),
        ("F16", None, ["m-BF16.gguf", "mmproj-F16.gguf"]),
        ("Q8_0", "model-27B-MTP-Q8_0.gguf", ["dflash-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "dspark-m-Q8_0.gguf"]),
        ("Q4_0", "imatrix/m-Imatrix-Q4_0.gguf", ["m-Q4_0.imatrix.gguf"]),
        ("m-imatrix-Q4_0.gguf", "m-imatrix-Q4_0.gguf", []),
    ],
)
def test_a_tag_picks_a_model_and_never_its_companions(tag, chosen, others):
    assert choose_gguf([*others, *filter(None, [chosen])], tag) == chosen


@pytest.mark.parametrize(
    ("name", "parts"),
    [("o/r.gguf:Q8_0", ("o/r.gguf", "Q8_0")), ("o/r:Q8_0/m.gguf", ("o/r", "Q8_0/m.gguf")), ("configs/m.json", None)],
)
def test_a_name_that_ends_as_a_file_does_is_for_the_hub_only_with_a_tag(name, parts):
    assert hub_name(name) == parts
