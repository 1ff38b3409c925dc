#!/usr/bin/env python3
"""Write transformers' float32 logits for rows of token ids.

    oracle.py CHECKPOINT_DIR TOKENS.npy LOGITS.npy [--first N]

TOKENS is [sequences, length], and LOGITS is [sequences, length - N, vocab]. This needs torch and transformers, whose
own requirements clash with ours, so the other scripts run it in another Python, through `float_logits`.
"""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def add_oracle_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--oracle", type=Path, required=True, help="a Python that has torch and transformers")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for results that need no second run")


def cache_key(files: list[Path], settings: bytes) -> str:
    """Changes when the settings do, or any of the files."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode() + settings).hexdigest()[:12]


def float_logits(
    python: Path, cache: Path, checkpoint: Path, tokens: NDArray[np.int32], first: int = 0
) -> NDArray[np.float32]:
    """The logits from position `first` on, mapped from a file in `cache`."""
    files = [checkpoint / "config.json", *sorted(checkpoint.glob("*.safetensors"))]
    key = cache_key(files, repr((tokens.tolist(), first)).encode())
    result = cache / f"{checkpoint.resolve().name}-{key}.npy"
    if not result.exists():
        cache.mkdir(parents=True, exist_ok=True)
        given, partial = result.with_suffix(".tokens.npy"), result.with_suffix(".part")
        np.save(given, tokens)
        subprocess.run([python, __file__, checkpoint, given, partial, f"--first={first}"], check=True)
        partial.rename(result)
        given.unlink()
    return np.load(result, mmap_mode="r")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("logits", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the first position whose logits are kept")
    args = parser.parse_args()

    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        args.checkpoint, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        sys.exit(f"transformers did not find these weights: {sorted(loading['missing_keys'])}")
    tokens = torch.from_numpy(np.load(args.tokens)).long()
    kept = tokens.shape[1] - args.first
    logits = np.lib.format.open_memmap(args.logits, "w+", np.float32, (len(tokens), kept, model.config.vocab_size))
    with torch.inference_mode():
        for index, row in enumerate(tokens):
            logits[index] = model(row[None], use_cache=False, logits_to_keep=kept).logits[0].numpy()
    logits.flush()


if __name__ == "__main__":
    main()
