import random
import tracemalloc

import pytest

from deltaloom.chat.tokens import TurnTokenizer
from deltaloom.errors import ContextError
from deltaloom.formats.tokenizer import Tokenizer


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **how: lengths.append(len(text)) or encode(self, text, **how)
    )
    return lengths


def test_ids_are_those_of_the_whole_text_whatever_is_remembered(steering):
    rng, turns = random.Random(0), TurnTokenizer(steering.tokenizer, context=100)
    fragments = ["<|im_start|>", "<|im_end|>", "<think>", "<|im_", "the", " fox", "\n", " ", "e", "\u0301", "中"]
    for _ in range(2000):
        text = "".join(rng.choices(fragments, k=rng.randrange(12)))
        assert turns.encode(text) == steering.tokenizer.encode(text)


def test_only_new_turns_are_tokenised(tiny_tokenizer, tokenised):
    turns, text = TurnTokenizer(tiny_tokenizer, 4096), "".join(f"<|im_start|>{at} fox<|im_end|>\n" for at in range(40))
    turns.encode(text)
    tokenised.clear()
    turns.encode(text + "<|im_start|>more<|im_end|>\n")
    assert tokenised == [len("<|im_end|>\n<|im_start|>more")]


def test_what_is_remembered_is_bounded(tiny_tokenizer):
    turns = TurnTokenizer(tiny_tokenizer, 1000)
    tracemalloc.start()
    for number in range(3000):
        turns.encode(f"{number}<|im_end|>")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100_000


def test_a_huge_prompt_is_refused_after_its_first_slice(tiny_tokenizer, tokenised):
    with pytest.raises(ContextError, match=r"about 1\d{6} tokens is longer than the context of 512"):
        TurnTokenizer(tiny_tokenizer, 512).encode(" fox" * 1_500_000)
    assert sum(tokenised) < 20_000
