"""The tokenizer in a GGUF file's metadata."""

import re
from dataclasses import dataclass

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from deltaloom.formats.fields import Fields
from deltaloom.formats.text.bpe import BytePairs
from deltaloom.formats.text.strings import StringArray
from deltaloom.formats.tokenizer import Tokenizer

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # Values of tokenizer.ggml.token_type.
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_MOST_ADDED_TOKENS = 1 << 16
_PADDING = re.compile(rb"\[PAD[0-9]+\]")  # Ollama marks the rows that no token has as user-defined.


@dataclass(frozen=True)
class _Rules:
    """What `tokenizer.ggml.pre` stands for, as the model's own tokenizer.json has it."""

    patterns: tuple[str, ...]  # Each splits the pieces that the last one left.
    nfc: bool = False
    whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RULES = {
    "qwen35": _Rules((_QWEN35,), nfc=True),
    "qwen2": _Rules((_QWEN2,), nfc=True),
    "smollm": _Rules((r"\p{N}", _GPT2)),
    "gpt-2": _Rules((_GPT2,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Rules((_LLAMA3,), whole_words=True, adds_bos=True)),
}


def check_tokenizer(metadata: Fields) -> None:
    """Refuses an unsupported tokenizer without loading it."""
    if (model := metadata.get("tokenizer.ggml.model", str)) != "gpt2":
        kind = "SentencePiece" if model == "llama" else repr(model)
        raise metadata.error(f"{kind} tokenizers are not supported in GGUF files. Use the model's safetensors.")
    if (name := metadata.get("tokenizer.ggml.pre", str)) not in _RULES:
        raise metadata.error(f"the pre-tokenizer {name!r} is not supported; {', '.join(_RULES)} are")
    metadata.require("tokenizer.ggml.add_space_prefix", False)


def load_tokenizer(metadata: Fields) -> Tokenizer:
    check_tokenizer(metadata)
    rules = _RULES[metadata.get("tokenizer.ggml.pre", str)]
    adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, rules.adds_bos)
    stops = [_named_id(metadata, name) for name in ("eos", "eot", "eom")]
    if (key := "tokenizer.ggml.eos_token_ids") in metadata:  # Ollama's.
        tokens = range(len(metadata.get("tokenizer.ggml.tokens", StringArray)))
        stops += [token for token in metadata.get(key, memoryview) if type(token) is int and token in tokens]
    return Tokenizer(
        _vocabulary(metadata, rules),
        bos=_named_id(metadata, "bos") if adds_bos else None,
        declared_stops=frozenset(token for token in stops if token is not None),
    )


def read_template_tokens(metadata: Fields) -> dict[str, str]:
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray)
    ids = {variable: _named_id(metadata, name) for variable, name in _TEMPLATE_TOKENS.items()}
    return {variable: tokens[token].decode(errors="replace") for variable, token in ids.items() if token is not None}


def _named_id(metadata: Fields, name: str) -> int | None:
    if (key := f"tokenizer.ggml.{name}_token_id") not in metadata:
        return None
    return metadata.integer(key, least=0, most=len(metadata.get("tokenizer.ggml.tokens", StringArray)) - 1)


def _vocabulary(metadata: Fields, rules: _Rules) -> BytePairs:
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray)
    kinds = np.asarray(metadata.get("tokenizer.ggml.token_type", memoryview))
    if len(kinds) != len(tokens):
        raise metadata.error(f"there are {len(kinds)} token types for {len(tokens)} tokens")
    added_ids = np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    if len(added_ids) > _MOST_ADDED_TOKENS:
        raise metadata.error(f"{len(added_ids):,} added tokens are too many")
    padding = {token for token in added_ids if kinds[token] == _USER_DEFINED and _PADDING.fullmatch(tokens[token])}
    added = {
        token: AddedToken(text, normalized=False, special=bool(kinds[token] != _USER_DEFINED))
        for token in added_ids
        if token not in padding and (text := tokens[token].decode(errors="replace"))
    }
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.normalizer = normalizers.NFC() if rules.nfc else None
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(text)) for text in rules.patterns])
    return BytePairs(
        metadata.source,
        tokens=tokens,
        merges=metadata.get("tokenizer.ggml.merges", StringArray),
        added=added,
        padding=frozenset(padding.union(np.flatnonzero(kinds == _UNUSED).tolist())),
        pipeline=pipeline,
        whole_words=rules.whole_words,
    )
