#!/usr/bin/env python3
"""Train in transformers and PEFT, in float32, for the scripts that compare with them.

    torch_trainer.py gradients CHECKPOINT SAMPLES.json OUT
    torch_trainer.py lora CHECKPOINT SAMPLES.json ADAPTER --rate R [--threads N]

SAMPLES holds a list for each step, of {"tokens": [...], "scored": [...]}. `gradients` writes those of the first step's
mean loss as the checkpoint OUT, in the weights' place. `lora` trains ADAPTER with AdamW, clipped to a norm of 1.
Both print JSON with the `losses`; `lora` adds each step's `seconds`.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


def learn(model: torch.nn.Module, sample: dict[str, list[int]], weight: float) -> float:
    tokens = torch.tensor([sample["tokens"]])
    labels = tokens.where(torch.tensor([sample["scored"]], dtype=torch.bool), -100)
    loss = model(input_ids=tokens, labels=labels, use_cache=False).loss * sum(sample["scored"])
    (loss * weight).backward()
    return loss.item()


def scored_in(samples: list[dict[str, list[int]]]) -> int:
    return sum(sum(sample["scored"]) for sample in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["gradients", "lora"])
    for name in "checkpoint", "samples", "folder":
        parser.add_argument(name, type=Path)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    steps = json.loads(args.samples.read_text())
    model = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
    if args.task == "gradients":
        losses = [learn(model, sample, 1 / scored_in(steps[0])) for sample in steps[0]]
        shutil.copytree(args.checkpoint, args.folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        gradients = {name: each.grad.contiguous() for name, each in model.named_parameters()}
        save_file(gradients, args.folder / "model.safetensors")
        print(json.dumps({"losses": losses}))
        return
    model = PeftModel.from_pretrained(model, args.folder, is_trainable=True).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses, seconds = torch.optim.AdamW(trained, args.rate, weight_decay=0.01), [], []
    for samples in steps:
        start, scored = time.perf_counter(), scored_in(samples)
        losses.append(sum(learn(model, sample, 1 / scored) for sample in samples) / scored)
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"losses": losses, "seconds": seconds}))


if __name__ == "__main__":
    main()
