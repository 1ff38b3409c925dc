"""What a LoRA adapter on every projection costs in speed: `python scripts/adapter_cost.py MODEL`.

Two engines take turns, one with no adapter loaded and one with a seeded adapter. Neither drafts, since random weights
would change what is accepted. Each figure is a median over the rounds.
"""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import typer

from deltaloom import LLM
from deltaloom.cli.arguments import Model
from deltaloom.formats.adapter import Lora, projections, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint

PROMPT, ANSWER = 512, 32


def write_seeded(folder: Path, model: str, rank: int) -> int:
    """Returns the number of parameters."""
    source, random, adapter = open_checkpoint(model), np.random.default_rng(0), {}
    for name in projections(source.spec, source.tensors):
        width, depth = source.tensors[name].shape
        down, up = (random.standard_normal(shape, np.float32) / 100 for shape in ((rank, depth), (width, rank)))
        adapter[name] = Lora(down, up, 1.0)
    write_adapter(folder, adapter, source)
    return sum(lora.down.size + lora.up.size for lora in adapter.values())


def rates(llm: LLM, prompt: list[int], adapter: str | None) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    timings = llm.generate(prompt, max_tokens=1 + ANSWER, temperature=0, ignore_eos=True, adapter=adapter).timings
    return PROMPT / timings.prefill_seconds, ANSWER / timings.decode_seconds


def main(model: Model, rank: int = 16, rounds: int = 9, device: str = "cpu", threads: int | None = None) -> None:
    options = {"device": device, "threads": threads, "context": 1024, "slots": 1, "snapshots": 0, "draft": "off"}
    with TemporaryDirectory() as folder:
        print(f"rank {rank}: {write_seeded(Path(folder), model, rank) / 1e6:.1f}M parameters")
        with LLM(model, **options) as plain, LLM(model, adapter=folder, **options) as adapted:
            ways = {"none loaded": (plain, None), "adapter": (adapted, None), "loaded, unused": (adapted, "none")}
            prompts = np.random.default_rng(0).integers(plain.vocab, size=(1 + rounds, PROMPT)).tolist()
            runs = [[rates(llm, prompt, adapter) for llm, adapter in ways.values()] for prompt in prompts]
    speeds = np.array(runs[1:])  # The first round warms up.
    print(f"{'':16}{f'prefill of {PROMPT}':>22}{f'decode of {ANSWER}':>22}")
    for index, way in enumerate(ways):
        own, shares = speeds[:, index].T, (speeds[:, index] / speeds[:, 0]).T
        cells = (f"{median(a):.1f} tok/s {median(b) - 1:+6.1%}" for a, b in zip(own, shares, strict=True))
        print(f"{way:16}" + "".join(f"{cell:>22}" for cell in cells))


if __name__ == "__main__":
    typer.run(main)
