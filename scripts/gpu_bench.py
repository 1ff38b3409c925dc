#!/usr/bin/env python3
"""Check and time the GPU back end, with no network and no model file. Run it in a clone.

    gpu_bench.py [SECTION...] [--size 4B] [--oracle PYTHON] [--keep DIR]

    suite         the kernel suite on the GPU, against the reference
    bandwidth     how fast a shader reads the card's memory
    speed         prefill, decode and 16 streams through the public API, without drafting
    transformers  the same for transformers in bf16, on CUDA if there is any
    tuning        the time of whole steps, at a long context too, under other tunings, and each kernel's share of it
    cpu           the speed of the CPU back end

With no section it runs them all. One that fails says why, the rest still run, and the exit status is 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from gpu_peer import ORDINARY_IDS, SAMPLING, STREAMS, report, seconds
from random_gguf import SIZES, text_config, write_standin

from deltaloom import LLM
from deltaloom.backends.step import Chunk, Draw, run_step
from deltaloom.backends.vulkan.choice import best_adapter
from deltaloom.backends.vulkan.device import Gpu, default_gpu
from deltaloom.backends.vulkan.peaks import peak_rates
from deltaloom.backends.vulkan.program import VulkanProgram
from deltaloom.backends.vulkan.tuning import HARDWARE, Tile
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.models.decoder import build_plan
from deltaloom.plan.inputs import PAGE_TOKENS, Capacity

ROOT = Path(__file__).resolve().parent.parent
OTHER_TUNINGS = [
    {"slices": 8},
    {"slices": 4},
    {"tiles": (Tile(1, 2), Tile(4, 4), Tile(8, 4))},
    {"tiles": (Tile(1, 1), Tile(4, 1), Tile(16, 2))},
    {"splits": 64},
    {"sharers": 1},
    {"sampler_threads": 512},
    {"subgroups": False},
]


@dataclass
class Rig:
    size: str
    folder: Path
    prompt: int
    tokens: int
    context: int
    oracle: str

    @cached_property
    def model(self) -> Path:
        if not (path := self.folder / f"{self.size}-random-Q4_K_M.gguf").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_standin(self.size, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return path


def suite(rig: Rig) -> None:
    tests = ["tests/backends", "--ignore=tests/backends/cpu", "-k", "vulkan"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *tests], cwd=ROOT, check=True)


def bandwidth(rig: Rig) -> None:
    rate, *_ = peak_rates(default_gpu())
    print(f"{rate / 1e9:,.1f} GB/s, enough to read the weights {rate / rig.model.stat().st_size:,.1f} times a second")


def speed(rig: Rig, device: str = "vulkan") -> None:
    options = {"slots": STREAMS, "context": rig.prompt + rig.tokens + 8, "snapshots": 0, "draft": "off"}
    with LLM(rig.model, device=device, **options) as llm, ThreadPoolExecutor(STREAMS) as pool:

        def generate(streams: int, prompt: int, tokens: int) -> None:
            prompts = np.random.default_rng(0).integers(ORDINARY_IDS, size=(streams, prompt))
            list(pool.map(partial(llm.generate, max_tokens=tokens, ignore_eos=True, **SAMPLING), prompts))

        report(generate, rig.prompt, rig.tokens)


def transformers(rig: Rig) -> None:
    peer = [rig.oracle, "-E", ROOT / "scripts" / "gpu_peer.py"]  # -E: our PYTHONPATH is not for it.
    subprocess.run([*peer, json.dumps(text_config(rig.size)), str(rig.prompt), str(rig.tokens)], check=True)


def tuning(rig: Rig) -> None:
    source, rows = open_checkpoint(str(rig.model)), min(rig.prompt, 256)
    context = max(rig.context, 256)
    all_pages = range(max(4 * STREAMS, -(-context // PAGE_TOKENS)))
    plan = build_plan(source.spec, source.tensors, Capacity(context=context, slots=STREAMS, pages=len(all_pages)))

    def batch(sequences: int, tokens: int) -> list[Chunk]:
        pages = (range(4 * slot, 4 * slot + 4) for slot in range(sequences))
        return [Chunk(slot, 256 - tokens, range(tokens), own, [Draw(**SAMPLING)]) for slot, own in enumerate(pages)]

    batches = {"1 x 1": batch(1, 1), "4 x 1": batch(4, 1), "16 x 1": batch(STREAMS, 1), f"1 x {rows}": batch(1, rows)}
    batches[f"1 x 1 at {context}"] = [Chunk(0, context - 1, [0], all_pages, [Draw(**SAMPLING)])]
    print("ms for a step of sequences x rows:", ", ".join(batches))
    for changes in {}, *OTHER_TUNINGS:
        gpu = Gpu(best_adapter(), replace(HARDWARE, eager=False, **changes))
        with closing(VulkanProgram(plan, source.tensors, gpu)) as program:
            times = (seconds(partial(run_step, program, each)) for each in batches.values())
            print(*(f"{1000 * time:9.2f}" for time in times), changes or "as shipped")
            for name, each in {} if changes else batches.items():
                print(f"    {name}: {shares(program, each)}")


def shares(program: VulkanProgram, batch: list[Chunk]) -> str:
    """The milliseconds that each kernel takes in one step, by the GPU's clock."""
    timeline, nanoseconds = program.time(partial(run_step, program, batch)), Counter()
    (run,), (track,) = timeline.runs, timeline.tracks
    for doing, took in zip(track.doing, np.diff(track.times), strict=False):
        if doing >= 0:
            nanoseconds[run.steps[doing].kernel.name] += took
    return ", ".join(f"{name} {took / 1e6:.2f}" for name, took in nanoseconds.most_common())


SECTIONS = {run.__name__: run for run in (suite, bandwidth, speed, transformers, tuning)}
SECTIONS["cpu"] = partial(speed, device="cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION")
    parser.add_argument("--size", choices=SIZES, default="4B")
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=128, help="tokens to decode")
    parser.add_argument("--context", type=int, default=32768, help="the long context of the tuning section")
    parser.add_argument("--oracle", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the stand-in for the next run")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    print(default_gpu().identity)
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(args.size, args.keep or Path(folder), args.prompt, args.tokens, args.context, args.oracle)
        for name in args.sections or SECTIONS:
            print(f"\n== {name}")
            try:
                SECTIONS[name](rig)
            except Exception:
                traceback.print_exc(limit=-1, file=sys.stdout)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
