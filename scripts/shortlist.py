"""How the MTP head's shortlist fares beside the whole LM head, for each 100 tokens from a cold start.

python scripts/shortlist.py MODEL [--text FILE]

With a text, it gives the share of the model's greedy tokens along that text that were listed, which needs no MTP head.
Without, it generates with one draft a step and no lookup, and gives the share of drafts that were accepted.
"""

import random
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import typer

from deltaloom import LLM
from deltaloom.backends.tally import HostTally
from deltaloom.cli.arguments import Model
from deltaloom.engine import sizing
from deltaloom.engine.drafting.shortlist import Shortlist, shortlist_size

SPAN, SPANS = 100, 8


def acceptance(model: str) -> list[tuple[int, int]]:
    """Each span is a new request, so that the text cannot fall into a loop."""
    with LLM(model, draft=1, drafter="mtp", context=1024, slots=1) as llm:
        prompts = [random.Random(seed).choices(range(llm.vocab), k=4) for seed in range(SPANS)]
        usages = [llm.generate(prompt, max_tokens=SPAN, temperature=0, ignore_eos=True).usage for prompt in prompts]
    return [(usage.accepted_tokens, usage.drafted_tokens) for usage in usages]


def coverage(model: str, text: str) -> dict[str, list[float]]:
    with LLM(model, draft="off", context=SPAN * SPANS, slots=1) as llm:
        logits = llm.logits(llm.tokenize(text)[: SPAN * SPANS])
    size = shortlist_size(llm.vocab)
    shortlist, hits = Shortlist(llm.vocab, size), {"shortlist": [], "lowest ids": []}
    tally = HostTally(logits.__getitem__, llm.vocab, shortlist.learnt_count)
    for at, row in enumerate(logits):
        token = int(row.argmax())
        hits["shortlist"].append(token in shortlist.tokens)
        hits["lowest ids"].append(token < size)
        shortlist.learn([token], tally, range(at, at + 1))
    return {name: [mean(each[at : at + SPAN]) for at in range(0, len(each), SPAN)] for name, each in hits.items()}


def main(model: Model, text: Path | None = None) -> None:
    if text:
        rows = coverage(model, text.read_text("utf-8"))
    else:
        counts = {"shortlist": acceptance(model)}
        with patch.object(sizing, "shortlist_size", lambda vocab: vocab):
            counts["whole head"] = acceptance(model)
        rows = {name: [accepted / drafted for accepted, drafted in spans] for name, spans in counts.items()}
    for name, shares in rows.items():
        print(f"{name:<12}", *(f"{share:.2f}" for share in shares))


if __name__ == "__main__":
    typer.run(main)
