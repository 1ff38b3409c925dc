"""What the scripts that compare with transformers share. Its requirements clash with ours, so it runs in another
Python, the oracle.
"""

import argparse
import hashlib
import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom.train.learner import Sample

SCRIPTS = Path(__file__).parent


def oracle_parser(description: str, *, cache: bool = False, required: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--oracle", type=Path, required=required, help="a Python that has torch, transformers and PEFT")
    if cache:
        parser.add_argument("--cache", type=Path, required=True, help="a folder for results that need no second run")
    return parser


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
        subprocess.run([python, SCRIPTS / "torch_logits.py", checkpoint, given, partial, str(first)], check=True)
        partial.rename(result)
        given.unlink()
    return np.load(result, mmap_mode="r")


def convert_to_gguf(python: Path, llama_cpp: Path, checkpoint: Path, file: Path) -> None:
    """In F32, by llama.cpp's converter."""
    command = [python, SCRIPTS / "to_gguf.py", llama_cpp, checkpoint, "--outfile", file, "--outtype", "f32"]
    converted = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if converted.returncode:
        raise SystemExit(f"the converter failed:\n{converted.stderr[-2000:]}")


def trainer_command(python: Path, task: str, model: Path, steps: Sequence[Sequence[Sample]], folder: Path) -> list:
    """For torch_trainer.py. Writes the samples beside `folder`."""
    lists = [[{"tokens": each.tokens.tolist(), "scored": each.scored.tolist()} for each in step] for step in steps]
    (samples := folder.with_suffix(".json")).write_text(json.dumps(lists))
    return [python, SCRIPTS / "torch_trainer.py", task, model, samples, folder]


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, over the largest of their values."""
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def write_record(path: Path, record: Mapping[str, object]) -> None:
    """JSON with a line for each entry, so that a diff shows which one changed."""
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
