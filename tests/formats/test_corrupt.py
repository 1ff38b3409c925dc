"""Damaged files either load or raise ModelError, in little time and memory."""

import json
import os
import random
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from deltaloom.errors import ModelError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.gguf.file import read_gguf
from deltaloom.formats.headers import read_headers
from deltaloom.formats.text.strings import StringArray, StringIndex
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity
from tests.formats.files import TINY, copy_tiny, write_gguf, write_llama_folder, write_llama_gguf
from tests.models import seeded

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = 200
ODD_NUMBERS = [0, 1, 3, 9, 255, 1 << 16, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    1 << 24,
    10**400,
    0.5,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "x",
    [],
    [[]],
    {},
    {"a": 1},
]


def loads(path, *, weights=True, tokenizer=True):
    """Whether the model opens and can be used. Any error but a ModelError escapes."""
    try:
        checkpoint = open_checkpoint(path)
        for tensor in checkpoint.tensors.values() if weights else ():
            assert tensor.read(0, tensor.rows).shape == (tensor.rows, tensor.row_bytes)
        if tokenizer:
            text = checkpoint.load_tokenizer()
            text.decode([*text.encode("the ab <s><think> é 12"), *range(300), *text.stop_tokens])
    except ModelError:
        return False
    return True


def scrambled(document, rng):
    """A copy with one value replaced, at any depth."""
    document = parent = json.loads(json.dumps(document))
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
            parent[key] = rng.choice(ODD_VALUES)
            return document
        parent = parent[key]


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors, keys, body=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_a_file_cut_anywhere_is_refused_when_it_is_opened(tmp_path, container):
    if container == "gguf":
        model = path = write_llama_gguf(tmp_path / "m.gguf")
    else:
        model, path = tmp_path, write_llama_folder(tmp_path) / "model.safetensors"
    for size in [path.stat().st_size - 1, 100_000, *range(6000, 4, -61)]:
        os.truncate(path, size)
        with pytest.raises(ModelError, match="cut short"):
            open_checkpoint(model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "little-endian"),
        (header(1 << 60, 0), "count of .* tensors"),
        (header(0, 1 << 60), "count of .* keys"),
        (header(0, 1, struct.pack("<Q", 1 << 60)), "bytes in a string"),
        (header(0, 1, string(b"\xff")), "not UTF-8"),
        (header(0, 1, string(b"k") + struct.pack("<IQ", 8, 1 << 26)), "cut short"),
        (header(0, 1, string(b"k") + struct.pack("<I", 99)), "unknown type 99"),
        (header(0, 1, string(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "array of arrays"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 4, 1 << 60)), "array elements"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 60)), "strings"),
        (header(0, 1, string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 20) + string(b"a")), "cut short"),
        (header(0, 2, (string(b"k") + struct.pack("<II", 4, 1)) * 2), "same name twice"),
        (header(0, 1, string(b"general.alignment") + struct.pack("<II", 4, 0)), "alignment"),
        (header(1, 0, string(b"t") + struct.pack("<I", 1 << 30)), "dimensions"),
        (header(1, 0, string(b"t") + struct.pack("<I2QIQ", 2, 1 << 63, 1 << 63, 0, 0)), "cut short"),
        (
            header(2, 0, b"".join(string(n) + struct.pack("<IQIQ", 1, 8, 0, 0) for n in (b"a", b"b"))) + bytes(99),
            "overlap",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_is_named_without_allocating_for_it(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=message):
            open_checkpoint(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "width", "message"), [(8, 33, "blocks of 32 cannot fill"), (777, 32, "has type number 777")]
)
def test_a_tensor_that_cannot_be_decoded_is_named(tmp_path, kind, width, message):
    (tmp_path / "m.gguf").write_bytes(header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, width, kind, 0)) + bytes(99))
    with pytest.raises(ModelError, match=message):
        read_gguf(tmp_path / "m.gguf").tensor("t")


def test_a_scrambled_gguf_header(tmp_path):
    path = write_llama_gguf(tmp_path / "m.gguf")
    original = path.read_bytes()[: read_gguf(path).data_offset]
    rng, outcomes = random.Random(0), set()
    for _ in range(2 * ROUNDS):
        # Most of the header is tokens, so aim as often at the settings before them and the tensors after.
        at = rng.choice([rng.randrange(600), rng.randrange(len(original) - 8), len(original) - 8 - rng.randrange(900)])
        damage = rng.choice(ODD_NUMBERS).to_bytes(8, "little")[: rng.choice([1, 4, 8])]
        with path.open("r+b") as file:
            file.write(original[:at] + damage + original[at + len(damage) :])
        outcomes.add(loads(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
def test_a_scrambled_json_file(tmp_path, name):
    folder = copy_tiny(tmp_path)
    path = folder / name
    document = json.loads(path.read_bytes()) if path.exists() else {"top_k": 1, "do_sample": True, "eos_token_id": [1]}
    if name == "tokenizer_config.json":
        document |= {"added_tokens_decoder": {"771": {"content": "<a>", "special": True}}, "chat_template": "T"}
    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS if len(document) > 7 else ROUNDS // 4):
        path.write_text(json.dumps(scrambled(document, rng)))
        outcomes.add(loads(folder, weights=False, tokenizer=name != "config.json"))
    assert outcomes == {True, False}


def plans(path):
    try:
        _, spec, tensors = read_headers(str(path), None, None)
        build_plan(spec, tensors, Capacity(context=64, slots=1, pages=1, depth=1, shortlist=64))
    except ModelError:
        return False
    return True


def plan_scrambled_models(folder, rounds):
    """Damages the settings of each architecture, in a folder, a bare config and a GGUF header."""
    rng, outcomes = random.Random(0), set()
    for model, config in seeded.CONFIGS.items():
        path = seeded.write_converted(seeded.write_folder(folder, model) / "m.gguf", model)
        original = path.read_bytes()[: read_gguf(path).data_offset]
        # A setting's type and value follow its key, and a tensor's sizes follow its name.
        ends = [original.index(key.encode()) + len(key) for key in seeded.recorded(model)["metadata"]]
        ends += [original.index(string(name.encode())) + 8 + len(name) for name in read_gguf(path).entries]
        for _ in range(rounds):
            (folder / "config.json").write_text(json.dumps(scrambled(config, rng)))
            at, damage = rng.choice(ends) + rng.choice([0, 4, 4, 4, 12]), rng.choice(ODD_NUMBERS) % (1 << 32)
            with path.open("r+b") as file:
                file.write(original[:at] + damage.to_bytes(4, "little") + original[at + 4 :])
            outcomes |= {(kind, plans(each)) for kind, each in enumerate([folder, folder / "config.json", path])}
    assert len(outcomes) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_scrambled_settings_of_every_architecture_are_planned_or_refused_within_a_gigabyte(tmp_path):
    script = f"""
import pathlib, resource
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
from tests.formats.test_corrupt import plan_scrambled_models
plan_scrambled_models(pathlib.Path({str(tmp_path)!r}), 40)
"""
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves address space.
    subprocess.run([sys.executable, "-c", script], check=True, env=settings, cwd=Path(__file__).parents[2])


def test_a_huge_config_is_refused_unread(tmp_path):
    os.truncate(write_llama_folder(tmp_path) / "config.json", 1 << 23)
    with pytest.raises(ModelError, match="a config should have at most"):
        open_checkpoint(tmp_path)


def test_a_scrambled_safetensors_header(tmp_path):
    path = write_llama_folder(tmp_path) / "model.safetensors"
    original = path.read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    rng, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        document = scrambled(json.loads(original[8:end]) | {"__metadata__": {"format": "pt"}}, rng)
        path.write_bytes(string(json.dumps(document).encode()) + original[end:])
        outcomes.add(loads(tmp_path, tokenizer=False))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff\xfe\xff", b"[" * 100_000, b"1" * 10_000, (TINY / "config.json").read_bytes()[:700]],
    ids=["empty", "list", "binary", "deep", "digits", "cut"],
)
def test_a_config_that_is_no_json_object_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=r"config\.json .* JSON"):
        open_checkpoint(tmp_path)


def test_strings_that_look_like_length_prefixes_are_read_and_found(tmp_path):
    rng = random.Random(0)
    awkward = ["", "\1" + "\0" * 7, "\0" * 20, "x" * 256, "é" * 300, "y" * 70_000]
    same_ends = [f"eight by{index:03}tes alike" for index in range(50)]
    texts = [rng.choice(awkward[:5]) if rng.random() < 0.002 else f"t{index}" for index in range(20_000)]
    texts += awkward + same_ends
    metadata = read_gguf(write_gguf(tmp_path / "m.gguf", {"texts": texts, "after": 7}, {})).metadata
    assert metadata.integer("after") == 7
    strings = metadata.get("texts", StringArray)
    assert [strings[index].decode() for index in range(len(strings))] == texts
    assert strings.data == StringArray.of(texts).data
    np.testing.assert_array_equal(strings.bounds, StringArray.of(texts).bounds)
    index = StringIndex(strings)
    for text in awkward + same_ends + texts[:50]:
        assert index.find(text.encode()) == texts.index(text)
    assert index.find(b"eight by999tes alike") is None
    sought = [*awkward, *same_ends, *texts[:50], "eight by999tes alike", "x" * 99 + "?" + "x" * 156, "t", "\0t1"]
    spans = StringArray.of(sought)
    found = index.find_all(spans.data, spans.bounds[:-1].astype(np.int64) + 8, spans.bounds[1:].astype(np.int64))
    assert found.tolist() == [texts.index(text) if text in texts else -1 for text in sought]
