"""What the whole model says: how well it predicts a text, and whether it always gives the same bits."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from deltaloom.chat.reply import Reply
from deltaloom.llm import LLM
from deltaloom.progress import Progress

PROMPT_TOKENS, NEW_TOKENS, REPEATED_TOKENS = 70, 64, 8  # The prompt is more than a page.
ALTERNATIVES = 20
LARGEST_LOSS = 700  # In nats. The exponential of much more overflows.


@dataclass(frozen=True)
class Perplexity:
    """`tokens` were scored, each with the earlier ones of its `window`."""

    value: float
    tokens: int
    window: int


def measure_perplexity(llm: LLM, tokens: Sequence[int], progress: Progress) -> Perplexity:
    """Each window starts with the last token of the one before, or with the model's BOS, so that all are scored."""
    start, stride = llm.tokenize(""), llm.context - 1
    tokens, logprobs = [*start, *tokens], list[float]()
    for first in range(1, len(tokens), stride):
        progress("Measuring perplexity", first, len(tokens))
        window = [*(start or [tokens[first - 1]]), *tokens[first : first + stride]]
        logprobs += (score.logprob for score in llm.generate(window, max_tokens=0, score_prompt=True).prompt_scores)
    loss = -math.fsum(logprobs) / len(logprobs)
    return Perplexity(math.exp(min(loss, LARGEST_LOSS)), len(logprobs), llm.context)


def compare_ways(llm: LLM, tokens: Sequence[int]) -> tuple[Reply, dict[str, bool | None]]:
    """A greedy reply from a cold engine, and whether each other way to it gives the same log probabilities.

    None stands for a way that the engine's options rule out.
    """
    prompt = tokens[:PROMPT_TOKENS]
    ask = partial(llm.generate, temperature=0, ignore_eos=True, logprobs=ALTERNATIVES)
    first = ask(prompt, max_tokens=NEW_TOKENS)
    whole = ask([*prompt, *first.token_ids], max_tokens=0, score_prompt=True).prompt_scores[len(prompt) - 1 :]
    again = ask(prompt, max_tokens=REPEATED_TOKENS)
    batched = None
    if llm.slots > 1:
        with closing(llm.stream(tokens[1:4], temperature=0, ignore_eos=True)) as companion:
            next(companion)  # From now on it has a row in every step, until the context is full.
            batched = ask(prompt, max_tokens=REPEATED_TOKENS)
    expected = first.scores[:REPEATED_TOKENS]
    return first, {
        "as one prompt": whole == first.scores,
        "from the cache": again.scores == expected if again.usage.cached_tokens else None,
        "in a batch": batched.scores == expected if batched else None,
    }
