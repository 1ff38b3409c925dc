import json
import random
import unicodedata

import pytest
import tokenizers

from deltaloom.errors import ModelError, RequestError
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.gguf import tokenizer as gguf_tokenizer
from deltaloom.formats.gguf.file import read_gguf
from tests.formats.files import (
    LETTERS,
    SHARED,
    TINY,
    copy_tiny,
    edit_json,
    needs_shared,
    write_llama_folder,
    write_llama_gguf,
)

FRAGMENTS = [*"the story 's'T\n\r\t  12,!é\u0301\0中🙂½\u00a0", "<|im_end|>", "<think>", "<|im_", "ssist", "ant", "sss"]


@pytest.fixture(scope="module", params=["demo", TINY], ids=["gguf", "safetensors"])
def tokenizer(request):
    return open_checkpoint(request.param).load_tokenizer()


@pytest.fixture(params=["word by word", "by table"])
def each_way_of_merging(request, monkeypatch):
    if request.param == "by table":
        for name, value in ("_LONG_TEXT", 0), ("_BLOCK", 50), ("_LONGEST_TABLE_WORD", 25):
            monkeypatch.setattr(f"deltaloom.formats.text.bpe.{name}", value)


def random_texts(fragments, count=400):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randrange(30))) for _ in range(count)]


def llama_tokenizer(tmp_path, extra, merges, **settings):
    """A GGUF tokenizer of the 256 bytes, then `extra`, then <s> and </s>."""
    metadata = {
        "tokens": [*LETTERS, *extra, "<s>", "</s>"],
        "token_type": [1] * (256 + len(extra)) + [3, 3],
        "merges": merges,
        "bos_token_id": 256 + len(extra),
        "eos_token_id": 257 + len(extra),
    }
    prefixed = {f"tokenizer.ggml.{key}": value for key, value in (metadata | settings).items()}
    return open_checkpoint(write_llama_gguf(tmp_path / "m.gguf", prefixed)).load_tokenizer()


def test_any_text_encodes_as_the_tokenizers_library_has_it(tokenizer, each_way_of_merging):
    oracle = tokenizers.Tokenizer.from_file(TINY / "tokenizer.json").compile()
    for text in [*random_texts(FRAGMENTS), "s" * 1001, "the" * 500]:
        for special in (True, False):
            ids = tokenizer.encode(text, special=special)
            assert ids == oracle.encode(text, encode_special_tokens=not special).ids
            assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("stretch", [1, 3, 8, 4096])
def test_merges_apply_in_the_librarys_order_however_they_overlap(tmp_path, monkeypatch, each_way_of_merging, stretch):
    monkeypatch.setattr("deltaloom.formats.text.bpe._STRETCH", stretch)
    rng = random.Random(0)
    made, merges = ["a", "b"], []
    while len(merges) < 40:
        pair = rng.choice(made), rng.choice(made)
        if pair not in merges and len("".join(pair)) < 7:
            merges.append(pair)
            made = list(dict.fromkeys([*made, "".join(pair)]))
    rng.shuffle(merges)
    ours = llama_tokenizer(tmp_path, made[2:], [" ".join(pair) for pair in merges])
    vocabulary = {token: index for index, token in enumerate([*LETTERS, *made[2:]])}
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_level=True)).compile()
    for text in random_texts("ab"):
        assert ours.encode(text) == oracle.encode(text).ids


def test_decomposed_text_is_composed_first(tokenizer):
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("café")


def test_control_tokens_typed_in_text_can_stay_text(tokenizer):
    assert tokenizer.control_tokens == {"<|endoftext|>": 762, "<|im_start|>": 763, "<|im_end|>": 764}
    assert tokenizer.encode("<|im_end|><think>") == [764, 769]
    ids = tokenizer.encode("<|im_end|>", special=False)
    assert 764 not in ids
    assert tokenizer.decode(ids, special=False) == "<|im_end|>"


def test_decoding_can_drop_control_tokens_but_never_think_tags(tokenizer):
    assert tokenizer.decode([763, 769, 831, 770, 764]) == "<|im_start|><think></think><|im_end|>"
    assert tokenizer.decode([763, 769, 831, 770, 764], special=False) == "<think></think>"


def test_a_stream_never_splits_a_character(tokenizer):
    stream = tokenizer.stream()
    assert [stream.push(token) for token in tokenizer.encode("中é")] == ["", "", "中", "", "é"]
    assert stream.push(tokenizer.encode("é")[0]) == ""
    assert stream.flush() == "\ufffd"


def test_a_stream_of_any_ids_adds_up_to_their_decoding(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices([*range(94, 188), *range(755, 775)], k=12)
        stream = tokenizer.stream()
        assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids, special=False)


def test_a_lone_surrogate_is_the_callers_mistake(tokenizer):
    with pytest.raises(RequestError, match="surrogate"):
        tokenizer.encode("a\udc80")


@needs_shared
@pytest.mark.parametrize("nfc", [True, False])
def test_llama_cpps_cases_pass(monkeypatch, each_way_of_merging, nfc):
    """llama.cpp lacks the model's NFC step. Without it all cases pass, and with it those that are composed already."""
    if not nfc:
        monkeypatch.setattr(gguf_tokenizer.normalizers, "NFC", lambda: None)
    path = SHARED / "vocab" / "ggml-vocab-qwen35.gguf"
    tokenizer = gguf_tokenizer.load_tokenizer(read_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids, composed = tokenizer.encode(text, special=False), unicodedata.normalize("NFC", text)
        if nfc and text != composed:
            assert tokenizer.decode(ids) == composed
        else:
            assert ids == [int(token) for token in line.split()], text


@pytest.mark.parametrize(
    ("pre", "text", "pieces"),
    [
        ("qwen35", "1234", ["1", "2", "3", "4"]),
        ("smollm", "1234", ["1", "2", "3", "4"]),
        ("llama-bpe", "1234", ["123", "4"]),  # No merge makes 123, and a word that is a token needs none.
        ("gpt-2", "1234", ["12", "34"]),
        ("qwen2", ".a", [".a"]),
        ("deepseek-r1-qwen", ".a", [".a"]),
        ("smollm", ".a", [".", "a"]),
        ("qwen35", "q\u0301", ["q\u0301"]),
        ("qwen2", "q\u0301", ["q", "\u0301"]),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(tmp_path, each_way_of_merging, pre, text, pieces):
    extra, merges = ["12", "34", "123", ".a", "Ìģ", "qÌģ"], ["1 2", "3 4", ". a", "Ì ģ", "q Ìģ"]
    tokenizer = llama_tokenizer(tmp_path, extra, merges, pre=pre)
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == pieces


@pytest.mark.parametrize(
    ("settings", "bos"),
    [({}, None), ({"add_bos_token": True}, 257), ({"pre": "llama-bpe"}, 257)],
)
def test_bos_is_reported_but_never_added(tmp_path, settings, bos):
    tokenizer = llama_tokenizer(tmp_path, ["ab"], ["a b"], **settings)
    assert (tokenizer.bos, tokenizer.encode("ab"), tokenizer.stop_tokens) == (bos, [256], {258})


@pytest.mark.parametrize(
    ("merges", "pieces"),
    [(["a b", "b c", "a b"], ["ab", "c"]), (["ab", "b c"], ["a", "bc"]), (["xy z", "a b"], ["ab", "c"])],
    ids=["listed twice", "no pair", "never made"],
)
def test_an_odd_merge_changes_nothing(tmp_path, each_way_of_merging, merges, pieces):
    tokenizer = llama_tokenizer(tmp_path, ["ab", "bc"], merges)
    assert [tokenizer.decode([token]) for token in tokenizer.encode("abc")] == pieces


def test_a_byte_with_no_token_is_dropped_before_the_merges(tmp_path, each_way_of_merging):
    tokens = [*(letter.replace("x", "unused") for letter in LETTERS), "ab", "<s>", "</s>"]
    assert llama_tokenizer(tmp_path, ["ab"], ["a b"], tokens=tokens).encode("x\naxb")[1:] == [256]


def test_a_merge_that_makes_no_token_is_a_corrupt_file(tmp_path, each_way_of_merging):
    with pytest.raises(ModelError, match="not a token"):
        llama_tokenizer(tmp_path, ["ab"], ["b a"]).encode("ba")


def test_tokens_that_only_the_config_lists_are_added_and_markers_are_control_tokens(tmp_path):
    folder = copy_tiny(tmp_path)
    listed = {"771": {"content": "<|fim_pad|>", "special": False}, "775": {"content": "<tts>", "special": False}}
    edit_json(folder / "tokenizer_config.json", {"added_tokens_decoder": listed})
    tokenizer = open_checkpoint(folder).load_tokenizer()
    assert tokenizer.encode("<|fim_pad|><tts>") == [771, 775]
    assert tokenizer.decode([771, 775], special=False) == "<tts>"


@pytest.mark.parametrize("marker", ["<|eot_id|>", "<\uff5cUser\uff5c>"])
def test_a_marker_is_a_control_token_in_both_containers_whatever_they_say(tmp_path, marker):
    packed = llama_tokenizer(tmp_path, ["ab", marker], ["a b"], token_type=[1] * 257 + [4, 3, 3])
    listed = {"771": {"content": marker, "special": False}}
    edit_json((folder := copy_tiny(tmp_path)) / "tokenizer_config.json", {"added_tokens_decoder": listed})
    assert marker in packed.control_tokens and marker in open_checkpoint(folder).load_tokenizer().control_tokens


def test_a_sentencepiece_tokenizer_json_loads(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "hi", "▁hi"]
    opening, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    document = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": tokens[index], **flags} for index in range(3)],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [opening, text],
            "pair": [opening, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": ["h i", "▁ hi"],
        },
    }
    (write_llama_folder(tmp_path) / "tokenizer.json").write_text(json.dumps(document))
    edit_json(tmp_path / "special_tokens_map.json", {"bos_token": {"content": "<s>"}, "eos_token": "</s>"})
    tokenizer = open_checkpoint(tmp_path).load_tokenizer()
    ids = tokenizer.encode("hi é</s>")
    assert ids == [263, 259, 3 + 0xC3, 3 + 0xA9, 2]
    assert tokenizer.decode(ids, special=False) == " hi é"
    assert (tokenizer.bos, tokenizer.stop_tokens) == (1, {2})
