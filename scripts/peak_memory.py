"""Fills every slot, KV page and snapshot, and prints the peak resident memory beside the announced total. Linux only.

python scripts/peak_memory.py MODEL --slots 4 --context 1024
"""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

import deltaloom.cli.main  # noqa: F401 - What every command imports is part of the figure.
from deltaloom import LLM
from deltaloom.cli.arguments import Model, with_option_groups
from deltaloom.options import EngineOptions

ANSWER_TOKENS = 16
WORDS = "fox", "key", "bell", "cave", "red", "river", "once", "story"


def fill(llm: LLM) -> None:
    def ask(seed: int, length: int) -> None:
        prompt = random.Random(seed).choices(range(llm.vocab), k=max(length - ANSWER_TOKENS, 1))
        llm.generate(prompt, max_tokens=ANSWER_TOKENS, ignore_eos=True, repetition_penalty=1.1, seed=seed)

    def chat(seed: int) -> None:
        text = " ".join(random.Random(seed).choices(WORDS, k=8))
        llm.chat([{"role": "user", "content": text}], max_tokens=4)

    with ThreadPoolExecutor(llm.slots) as pool:
        list(pool.map(chat, range(llm.slots + llm.snapshots)))
        list(pool.map(ask, range(max(llm.slots, 2)), [llm.context] * max(llm.slots, 2)))


@with_option_groups
def main(model: Model, *, engine: EngineOptions) -> None:
    with LLM(model, **engine) as llm:
        fill(llm)
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps({"announced_bytes": llm.memory_bytes, "peak_bytes": peak, "share": peak / llm.memory_bytes}))


if __name__ == "__main__":
    typer.run(main)
