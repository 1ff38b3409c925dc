"""Compare how far a back end and llama.cpp are from the float model, on one GGUF and the same tokens.

    python -m scripts.divergence CHECKPOINT_DIR GGUF TEXT_FILE --against LLAMA_BIN_DIR --oracle PYTHON --cache DIR

The text is cut into chunks of 512 tokens, and 255 in the second half of each are scored, as llama-perplexity does.
Prints each engine's mean KL divergence from transformers' float32. Exits with 1 if their ratio is above --limit.

llama-perplexity saves its log-probabilities in 16 bits, with a floor 16 below the best. So that this favours neither
side, ours get the same rounding, and tokens that the float model puts under the floor are left out. Our figure
without either shows how little that changes.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deltaloom import LLM
from scripts.oracle import cache_key, float_logits, oracle_parser

CHUNK = 512
FIRST = CHUNK // 2
SCORED = CHUNK - FIRST - 1
FLOOR = 16
LEVELS = 65535

Row = NDArray[np.float64]


def run_peer(folder: Path, gguf: Path, text: Path, chunks: int, cache: Path) -> Path:
    """The file in which llama-perplexity has saved its tokens and log-probabilities."""
    program = folder / "llama-perplexity"
    result = cache / f"{gguf.stem}-{cache_key([program, gguf, text], str(chunks).encode())}.logits"
    if not result.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = result.with_suffix(".part")
        sizes = ["-c", str(CHUNK), "-b", str(CHUNK), "--chunks", str(chunks)]
        command = [program, "-m", gguf, "-f", text, "-fa", "on", "-ngl", "0", *sizes, "--kl-divergence-base", partial]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or "Final estimate" not in done.stdout + done.stderr:
            sys.exit(f"llama-perplexity failed:\n{done.stderr[-1000:]}")
        partial.rename(result)
    return result


def read_peer(path: Path) -> tuple[NDArray[np.int32], NDArray[np.void]]:
    """The tokens, [chunks, CHUNK], and a record of log-probabilities for each scored one, [chunks, SCORED]."""
    _, vocab, chunks = np.fromfile(path, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(path, np.int32, chunks * CHUNK, offset=20).reshape(chunks, CHUNK)
    record = np.dtype([("step", "f4"), ("floor", "f4"), ("levels", "u2", vocab), ("padding", "u2", (vocab % 2,))])
    return tokens, np.memmap(path, record, "r", 20 + tokens.nbytes, (chunks, SCORED))


def log_softmax(logits: NDArray[np.float32]) -> Row:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def rounded_as_peer(log_q: Row) -> Row:
    floor = max(log_q.min(), log_q.max() - FLOOR)
    step = (log_q.max() - floor) / LEVELS
    return floor + step * np.rint(np.maximum(log_q - floor, 0) / step)


def divergence(log_p: Row, log_q: Row) -> float:
    """KL(p || q). The added q - p sums to nothing, but makes each term second order, so that some may be left out."""
    gap = log_q - log_p
    return float(np.sum(np.exp(log_p) * (np.expm1(gap) - gap)))


def score(expected: NDArray[np.float32], logits: NDArray[np.float32], record: np.void) -> tuple[float, float, float]:
    """One token's divergences: ours, the peer's, and ours with no rounding and no floor."""
    log_p, ours = log_softmax(expected), log_softmax(logits)
    kept = log_p > log_p.max() - FLOOR
    peer = record["floor"] + record["step"] * record["levels"][kept].astype(np.float64)
    return divergence(log_p[kept], rounded_as_peer(ours)[kept]), divergence(log_p[kept], peer), divergence(log_p, ours)


def standard_error(values: Row) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))


def main() -> None:
    parser = oracle_parser(__doc__, cache=True)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--against", type=Path, required=True, help="the folder that holds llama-perplexity")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--limit", type=float, default=1.1)
    args = parser.parse_args()

    tokens, records = read_peer(run_peer(args.against, args.gguf, args.text, args.chunks, args.cache))
    with LLM(args.gguf, device=args.device, slots=1, context=CHUNK) as llm:
        if bos := llm.tokenize(""):  # The peer starts each chunk with it, but saves the token that it replaced.
            tokens[:, 0] = bos[0]
        tokens = tokens[:, :-1]
        expected = float_logits(args.oracle, args.cache, args.checkpoint, tokens, FIRST)
        scores = [
            score(*position)
            for chunk, row in enumerate(tokens)
            for position in zip(expected[chunk], llm.logits(row)[FIRST:], records[chunk], strict=True)
        ]
    ours, peer, unrounded = np.array(scores).T
    ratio = ours.mean() / peer.mean()
    print(f"{args.gguf.name}: mean KL divergence over {len(scores):,} tokens, with standard errors")
    rows = {"deltaloom": ours, "unrounded": unrounded, "llama.cpp": peer, "paired gap": ours - peer}
    for name, values in rows.items():
        print(f"  {name:<10} {values.mean():9.6f} +- {standard_error(values):.6f}")
    print(f"  {'ratio':<10} {ratio:9.3f} +- {standard_error(ours - ratio * peer) / peer.mean():.3f}")
    sys.exit(not ratio <= args.limit)


if __name__ == "__main__":
    main()
