#!/usr/bin/env python3
"""Time transformers in bf16 on random weights, as gpu_bench.py times deltaloom. It uses CUDA if there is any.

    gpu_peer.py CONFIG_JSON_TEXT PROMPT_TOKENS NEW_TOKENS

transformers and deltaloom need different versions of tokenizers, so this imports nothing of deltaloom's.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

STREAMS = 16
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
ORDINARY_IDS = 700


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return median(times[1:])


def report(generate: Callable[[int, int, int], object], prompt: int, tokens: int) -> None:
    """`generate` takes the number of streams, the length of their prompts, and the tokens to make."""
    print(f"prefill of {prompt}: {prompt / seconds(partial(generate, 1, prompt, 1)):,.1f} tokens/s")
    for streams in 1, STREAMS:
        whole = seconds(partial(generate, streams, 1, tokens), 1)  # A prompt of one token is a decode step too.
        print(f"decode, {streams} at once: {streams * tokens / whole:,.1f} tokens/s")


def main(config: str, prompt: str, tokens: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device := "cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(config)), dtype=torch.bfloat16)

    def generate(streams: int, length: int, count: int) -> None:
        ids = torch.randint(ORDINARY_IDS, (streams, length), device=device)
        model.eval().generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=True, **SAMPLING).cpu()

    print(f"on {device}")
    report(generate, int(prompt), int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
