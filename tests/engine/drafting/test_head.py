from contextlib import closing

import numpy as np
import pytest

from deltaloom.backends.backend import load_program
from deltaloom.backends.step import Chunk, Draw, run_step, write_shortlist
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import Capacity
from tests.backends.harness import fetch, fill

VOCAB, PAGES = 832, range(8)


def load(model, device):
    plan = build_plan(model.spec, model.tensors, Capacity(512, 1, 8, rows=512, depth=2, shortlist=VOCAB))
    program = load_program(device, plan, model.tensors, 2)
    write_shortlist(program, np.arange(VOCAB, dtype=np.int32)[::-1])
    return closing(program)


def draft(program, position, token, guess=-1):
    return run_step(program, [Chunk(0, position, [token], PAGES, [Draw()], guess=guess)], "draft")


@pytest.mark.parametrize(("container", "tolerance"), [("safetensors", 0.004), ("gguf", 0.35)])
def test_the_heads_guesses_are_those_of_transformers(tiny_checkpoint, expected_cases, device, container, tolerance):
    with load(tiny_checkpoint if container == "safetensors" else open_checkpoint("demo"), device) as program:
        for case in expected_cases[:: 1 if device == "cpu" else 4]:
            tokens, first = case["prompt_ids"] + case["output_ids"], len(case["prompt_ids"]) - 1
            run_step(program, [Chunk(0, 0, tokens[:first], PAGES)])
            for at, (token, logit) in enumerate(zip(case["mtp_ids"], case["mtp_top_logits"], strict=True), first):
                outputs = draft(program, at, tokens[at])
                assert (outputs.logits[0, token], outputs.logits.max()) == pytest.approx((logit, logit), abs=tolerance)
                assert outputs.tokens == [token] or container == "gguf"
                run_step(program, [Chunk(0, at, tokens[at : at + 1], PAGES)])


def test_a_second_guess_reads_the_first_ones_hidden_row(tiny_checkpoint, expected_cases, device):
    """Written over the slot's last hidden row, it gives the same logits."""
    prompt = expected_cases[0]["prompt_ids"]
    with load(tiny_checkpoint, device) as program:
        run_step(program, [Chunk(0, 0, prompt[:-1], PAGES)])
        (first,) = draft(program, len(prompt) - 1, prompt[-1]).tokens
        hidden = fetch(program, "layers.4.guesses")[0]
        chained = draft(program, len(prompt), first, guess=0).logits.copy()
        assert not np.array_equal(draft(program, len(prompt), first).logits, chained)
        fill(program, "layers.4.last_hidden", hidden)
        assert np.array_equal(draft(program, len(prompt), first).logits, chained)
