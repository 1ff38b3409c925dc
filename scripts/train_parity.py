"""Check training against transformers and PEFT, and record what CI needs.

    python -m scripts.train_parity --oracle PYTHON

Run it from the repository's root. It compares every weight's gradient with torch's autograd, and then 50 steps of LoRA
from one adapter with PEFT's. It rewrites tests/data/gradients.json with a digest of torch's results, and exits with 1
if a gradient differs by over 1e-3 of its tensor's largest, or a loss by over 2%.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from deltaloom.formats.adapter import write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from scripts.oracle import oracle_parser, relative_error, trainer_command, write_record
from tests.conftest import TINY
from tests.train import gradients


def torch_gradients(python: Path, model: Path, scratch: Path) -> tuple[list[float], dict[str, np.ndarray]]:
    """Under our names, and for the weights in the forms that we hold."""
    out = scratch / f"{model.name}-gradients"
    command = trainer_command(python, "gradients", model, [gradients.SAMPLES], out)
    losses = json.loads(subprocess.check_output(command))["losses"]
    source, found = open_checkpoint(model), {}
    for name, tensor in open_checkpoint(out).tensors.items():  # Reading has changed two kinds as it changes weights.
        if name.endswith("decay_rate"):
            found[name] = np.log(-tensor.array()) / source.tensors[name].array()
        elif name != "rope_frequencies":
            one_was_added = bool(source.spec.gdn) and name.endswith("norm") and "linear_attn" not in name
            found[name] = tensor.array() - one_was_added
    return losses, found


def main() -> None:
    parser = oracle_parser(__doc__)
    parser.add_argument("--device", action="append", help="default: reference and cpu")
    args = parser.parse_args()

    record, passed = {}, True
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for model in gradients.MODELS:
            folder = gradients.folder_of(model, scratch)
            losses, expected = torch_gradients(args.oracle, folder, scratch)
            record[model] = {"losses": losses, **{name: gradients.digest(each) for name, each in expected.items()}}
            for device in args.device or ("reference", "cpu"):
                _, ours = gradients.full_gradients(folder, device)
                errors = {name: relative_error(ours[name], each) for name, each in expected.items()}
                worst = max(errors, key=errors.__getitem__)
                print(f"{model} on {device}: {len(errors)} gradients, the worst {errors[worst]:.1e}, of {worst}")
                passed &= all(error <= 1e-3 for error in errors.values())

        source, steps = open_checkpoint(TINY), gradients.lora_steps()
        (folder := scratch / "adapter").mkdir()
        write_adapter(folder, gradients.seeded_adapter(source), source)
        command = [*trainer_command(args.oracle, "lora", TINY, steps, folder), f"--rate={gradients.RATE}"]
        record["lora"] = {"losses": (theirs := json.loads(subprocess.check_output(command))["losses"])}
        for device in args.device or ["cpu"]:
            gap = np.abs(np.divide(gradients.lora_losses(source, device, steps), theirs) - 1).max()
            print(f"{len(steps)} steps on {device}: from {theirs[0]:.3f} to {theirs[-1]:.3f}, the widest gap {gap:.1e}")
            passed &= gap <= 0.02
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    write_record(gradients.RECORD, rounded)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
