"""The tokenizer in a GGUF file's metadata."""

import re

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers
from tokenizers.pre_tokenizers import Sequence, Split

from deltaloom.formats.architecture_terms import PreTokenizer
from deltaloom.formats.architectures import pre_tokenizers
from deltaloom.formats.fields import Fields
from deltaloom.formats.text.bpe import BytePairs
from deltaloom.formats.text.strings import StringArray
from deltaloom.formats.tokenizer import Tokenizer, is_marker

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # Values of tokenizer.ggml.token_type.
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_MOST_ADDED_TOKENS = 1 << 16
_PADDING = re.compile(rb"\[PAD[0-9]+\]")  # Ollama marks the rows that no token has as user-defined.


def check_tokenizer(metadata: Fields) -> None:
    """Refuses an unsupported tokenizer without loading it."""
    if (model := metadata.get("tokenizer.ggml.model", str)) != "gpt2":
        kind = "SentencePiece" if model == "llama" else repr(model)
        raise metadata.error(f"{kind} tokenizers are not supported in GGUF files. Use the model's safetensors.")
    if (name := metadata.get("tokenizer.ggml.pre", str)) not in (known := pre_tokenizers()):
        raise metadata.error(f"the pre-tokenizer {name!r} is not supported; {', '.join(known)} are")
    metadata.require("tokenizer.ggml.add_space_prefix", False)


def load_tokenizer(metadata: Fields) -> Tokenizer:
    check_tokenizer(metadata)
    rules = pre_tokenizers()[metadata.get("tokenizer.ggml.pre", str)]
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
    count = len(metadata.get("tokenizer.ggml.tokens", StringArray))
    if name in ("padding", "unknown") and not 0 <= metadata.number(key) < count:  # A config's -1, for none.
        return None
    return metadata.integer(key, least=0, most=count - 1)


def _vocabulary(metadata: Fields, rules: PreTokenizer) -> BytePairs:
    tokens = metadata.get("tokenizer.ggml.tokens", StringArray)
    kinds = np.asarray(metadata.get("tokenizer.ggml.token_type", memoryview))
    if len(kinds) != len(tokens):
        raise metadata.error(f"there are {len(kinds)} token types for {len(tokens)} tokens")
    added_ids = np.flatnonzero(np.isin(kinds, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    if len(added_ids) > _MOST_ADDED_TOKENS:
        raise metadata.error(f"{len(added_ids):,} added tokens are too many")
    padding = {token for token in added_ids if kinds[token] == _USER_DEFINED and _PADDING.fullmatch(tokens[token])}
    added = {
        token: AddedToken(text, normalized=False, special=bool(kinds[token] != _USER_DEFINED) or is_marker(text))
        for token in added_ids
        if token not in padding and (text := tokens[token].decode(errors="replace"))
    }
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.normalizer = normalizers.NFC() if rules.nfc else None
    pipeline.pre_tokenizer = Sequence([Split(Regex(text)) for text in rules.patterns])
    return BytePairs(
        metadata.source,
        tokens=tokens,
        merges=metadata.get("tokenizer.ggml.merges", StringArray),
        added=added,
        padding=frozenset(padding.union(np.flatnonzero(kinds == _UNUSED).tolist())),
        pipeline=pipeline,
        whole_words=rules.whole_words,
    )
