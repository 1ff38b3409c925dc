"""Compare the reference back end's logits with transformers' float32.

    python -m scripts.parity CHECKPOINT_DIR [GGUF...] --oracle PYTHON --cache DIR [--tokens 40]

The checkpoint and each GGUF of it get the same random tokens. The error is the largest difference in any logit, over
the largest logit. Exits with 1 if one is above --limit.
"""

import sys
from pathlib import Path

import numpy as np

from deltaloom import LLM
from deltaloom.formats.checkpoint import open_checkpoint
from scripts.oracle import float_logits, oracle_parser, relative_error


def main() -> None:
    parser = oracle_parser(__doc__, cache=True)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("ggufs", type=Path, nargs="*")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--limit", type=float, default=1e-3)
    args = parser.parse_args()

    vocab = open_checkpoint(args.checkpoint).spec.vocab
    tokens = np.random.default_rng(0).integers(vocab, size=(1, args.tokens), dtype=np.int32)
    (expected,) = float_logits(args.oracle, args.cache, args.checkpoint, tokens)
    largest = np.abs(expected).max()
    errors = []
    for model in args.checkpoint, *args.ggufs:
        with LLM(model, device="reference", slots=1, context=args.tokens + 1) as llm:
            logits = llm.logits(tokens[0])
        errors.append(relative_error(logits, expected))
        agreed = np.sum(logits.argmax(axis=1) == expected.argmax(axis=1))
        print(f"{model.name}: error {errors[-1]:.2e} of {largest:.1f}; same best token at {agreed} of {args.tokens}")
    sys.exit(not all(error <= args.limit for error in errors))


if __name__ == "__main__":
    main()
