"""Write transformers' float32 logits for rows of token ids. `oracle.float_logits` runs it.

    torch_logits.py CHECKPOINT_DIR TOKENS.npy LOGITS.npy FIRST

TOKENS is [sequences, length], and LOGITS is [sequences, length - FIRST, vocab].
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def main(checkpoint: str, tokens_file: str, logits_file: str, first: str) -> None:
    model, loading = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, output_loading_info=True)
    if loading["missing_keys"]:
        sys.exit(f"transformers did not find these weights: {sorted(loading['missing_keys'])}")
    tokens = torch.from_numpy(np.load(tokens_file)).long()
    kept = tokens.shape[1] - int(first)
    logits = np.lib.format.open_memmap(logits_file, "w+", np.float32, (len(tokens), kept, model.config.vocab_size))
    with torch.inference_mode():
        for index, row in enumerate(tokens):
            logits[index] = model(row[None], use_cache=False, logits_to_keep=kept).logits[0].numpy()
    logits.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
