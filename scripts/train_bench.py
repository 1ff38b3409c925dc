"""Time LoRA training beside transformers and PEFT in float32, and measure the peak memory of both. Linux only.

    python -m scripts.train_bench MODEL [--peer CHECKPOINT_DIR --oracle PYTHON] [--tokens N] [-- OPTIONS FOR train]

Run it from the repository's root. Both train rank 16 on every projection, one sample a step, with loss on every token.
Each round starts each trainer afresh, in turn. The peer's first step is a warm-up; all of ours count.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from deltaloom.bench.launch import DELTALOOM
from deltaloom.formats.adapter import write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.machine import usable_cores
from deltaloom.train.learner import Sample
from deltaloom.train.settings import new_settings
from deltaloom.train.start import initial_adapter
from scripts.oracle import oracle_parser, trainer_command

WORDS = "the of and to in is that it was for on are as with his they at be this from have or by one had not but".split()  # noqa: SIM905


def run(command: list[Any]) -> tuple[dict[str, Any], float]:
    """What it prints, and its peak resident memory in MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return json.loads(printed), usage.ru_maxrss / 1024


def main() -> None:
    parser = oracle_parser(__doc__, required=False)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*")
    parser.add_argument("--peer", type=Path, help="the same model as safetensors")
    for name, default in ("tokens", 512), ("steps", 3), ("rounds", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_intermixed_args()
    if args.peer and not args.oracle:
        parser.error("--peer needs --oracle")

    random, tokenizer = np.random.default_rng(0), open_checkpoint(args.model).load_tokenizer()
    texts = [" ".join(random.choice(WORDS, args.tokens - 1)) for _ in range(args.steps)]  # The last token ends it.
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data.jsonl")).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        ours = [*DELTALOOM, "train", args.model, data, "--out", Path(folder, "out"), "--json"]
        ours += ["--overwrite", "--rank=16", "--batch=1", "--holdout=0", f"--steps={args.steps}", *args.options]
        if args.peer:
            source, adapter = open_checkpoint(args.peer), Path(folder, "adapter")
            adapter.mkdir()
            write_adapter(adapter, initial_adapter(source, new_settings({"rank": 16}, source.spec)), source)
            ended = [np.int32([*tokenizer.encode(text), min(tokenizer.stop_tokens)]) for text in texts]
            steps = [[Sample(tokens, np.arange(len(tokens)) > 0)] for tokens in ended]
            theirs = [*trainer_command(args.oracle, "lora", args.peer, steps, adapter), f"--threads={usable_cores()}"]
        for _ in range(args.rounds):
            history, peak = run(ours)
            if history["tokens"] != args.tokens * args.steps:
                sys.exit(f"the samples have {history['tokens'] / args.steps} tokens, not {args.tokens}")
            rounds.append({"tokens/s": history["tokens_per_second"], "MiB": peak})
            if args.peer:
                peer, peer_peak = run(theirs)
                speed = args.tokens / median(peer["seconds"][1:])
                ratios = {"speed ratio": history["tokens_per_second"] / speed, "memory ratio": peak / peer_peak}
                rounds[-1] |= {"peer tokens/s": speed, "peer MiB": peer_peak, **ratios}
            print(", ".join(f"{name} {value:.4g}" for name, value in rounds[-1].items()), file=sys.stderr)
    print(json.dumps({name: round(median(each[name] for each in rounds), 3) for name in rounds[0]}))


if __name__ == "__main__":
    main()
