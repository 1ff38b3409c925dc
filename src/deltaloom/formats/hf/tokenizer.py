"""A transformers folder's tokenizer and chat template."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import AddedToken

from deltaloom.errors import ModelError
from deltaloom.formats.fields import Fields
from deltaloom.formats.text.bpe import BytePairs
from deltaloom.formats.text.strings import StringArray
from deltaloom.formats.tokenizer import Tokenizer, is_marker

_TEMPLATE_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_MOST_TOKENS = 1 << 22
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def read_settings(folder: Path) -> Fields:
    """tokenizer_config.json, over the special_tokens_map.json of older models."""
    older = Fields.load(folder / "special_tokens_map.json", optional=True)
    settings = Fields.load(folder / "tokenizer_config.json", optional=True)
    return Fields(settings.source, {**older.values, **settings.values})


def read_template_tokens(settings: Fields) -> dict[str, str]:
    def content(name: str) -> str:
        nested = isinstance(settings.values[name], dict)
        return settings.section(name).get("content", str) if nested else settings.get(name, str)

    return {name: content(name) for name in _TEMPLATE_TOKENS if name in settings}


def read_chat_template(folder: Path, settings: Fields) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text: {error}") from error
    if "chat_template" not in settings:
        settings = Fields.load(folder / "chat_template.json", optional=True)
    match settings.values.get("chat_template"):
        case None:
            return None
        case [*named]:
            for template in named:
                if isinstance(template, dict) and template.get("name") == "default":
                    return Fields(settings.source, template).get("template", str)
            return None
    return settings.get("chat_template", str)


def read_declared_stops(configs: Iterable[Fields]) -> frozenset[int]:
    stops: set[int] = set()
    for config in configs:
        if "eos_token_id" in config:
            declared = config.values["eos_token_id"]
            for token in declared if isinstance(declared, list) else [declared]:
                if type(token) is not int:
                    raise config.wrong("eos_token_id", "a token id, or a list of them")
                stops.add(token)
    return frozenset(stops)


def load_tokenizer(path: Path, settings: Fields, declared_stops: frozenset[int], vocab: int) -> Tokenizer:
    """The tokenizer in a tokenizer.json, for a network with `vocab` rows."""
    try:
        document = Fields.load(path)
        added = _added_tokens(document, settings)
        # The library reads all but the vocabulary, which is most of the file, and so tells what kind this is.
        model = {**document.section("model").values, "vocab": {}, "merges": [], "unk_token": None}
        pipeline = tokenizers.Tokenizer.from_str(json.dumps({**document.values, "model": model, "added_tokens": []}))
        byte_level = json.loads(pipeline.model.__getstate__()).get("byte_level")
        vocabulary = _byte_pairs(document, pipeline, added) if byte_level else _SentencePiece(document, added)
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is not a usable tokenizer: {error}") from error
    named = {token.content: index for index, token in added.items()}
    bos, eos = (named.get(read_template_tokens(settings).get(name, "")) for name in ("bos_token", "eos_token"))
    adds_bos = settings.get("add_bos_token", bool, _opens_with_token(json.loads(pipeline.to_str())["post_processor"]))
    return Tokenizer(
        vocabulary,
        bos=bos if adds_bos else None,
        declared_stops=frozenset(token for token in (*declared_stops, eos) if token is not None and 0 <= token < vocab),
    )


def _added_tokens(document: Fields, settings: Fields) -> dict[int, AddedToken]:
    """Those of tokenizer.json, and any that only tokenizer_config.json lists."""
    listed = settings.section("added_tokens_decoder")
    entries = {int(key): listed.section(key) for key in listed.values}
    for values in document.get("added_tokens", list, []):
        if not isinstance(values, dict):
            raise document.wrong("added_tokens", "a list of objects")
        entry = Fields(document.source, values)
        entries[entry.integer("id", least=0)] = entry
    added = {}
    for index, entry in sorted(entries.items()):
        if content := entry.get("content", str):
            flags = {flag: entry.get(flag, bool, False) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            special = entry.get("special", bool, False) or is_marker(content)
            added[index] = AddedToken(content, special=special, **flags)
    return added


def _opens_with_token(post_processor: object) -> bool:
    """Whether it puts a token before the text."""
    match post_processor:
        case {"processors": [*steps]}:
            return any(map(_opens_with_token, steps))
        case {"single": [dict(first), *_]}:
            return "seq" not in first
    return False


def _byte_pairs(document: Fields, pipeline: tokenizers.Tokenizer, added: dict[int, AddedToken]) -> BytePairs:
    model = document.section("model")
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        model.require(affix, "")
    ids = model.get("vocab", dict)
    if set(map(type, ids.values())) != {int} or not 0 <= min(ids.values()) <= max(ids.values()) < _MOST_TOKENS:
        raise model.wrong("vocab", "a map from tokens to ids")
    tokens = [""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token
    try:
        merges = StringArray.of(merge if type(merge) is str else " ".join(merge) for merge in model.get("merges", list))
    except TypeError as error:
        raise model.wrong("merges", "a list of pairs of tokens") from error
    return BytePairs(
        document.source,
        tokens=StringArray.of(tokens),
        merges=merges,
        added=added,
        padding=(),
        pipeline=pipeline,
        whole_words=model.get("ignore_merges", bool, False),
    )


class _SentencePiece:
    """A `Vocabulary` like Llama 2's. These are small, so the library runs all of it."""

    def __init__(self, document: Fields, added: dict[int, AddedToken]) -> None:
        source = tokenizers.Tokenizer.from_str(json.dumps(document.values))
        source.add_tokens(list(added.values()))
        source.padding = source.truncation = None
        self._compiled = source.compile()
        self.control_tokens = {token.content: index for index, token in added.items() if token.special}

    def encode(self, text: str, *, special: bool) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=not special).ids

    def token_bytes(self, token: int) -> bytes:
        spelling = (self._compiled.id_to_token(token) if 0 <= token < 1 << 32 else None) or ""
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("\u2581", " ").encode()
