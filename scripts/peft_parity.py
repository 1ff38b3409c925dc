"""Check adapters, merges and written checkpoints against PEFT and transformers, and record what CI needs.

    python -m scripts.peft_parity LLAMA_CPP_DIR --oracle PYTHON

Run it from the repository's root. It rewrites tests/data/peft.json. An error is the largest difference in any logit,
over the largest logit, between the reference back end and transformers in float32. Exits with 1 if one is too large.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from deltaloom import merge
from deltaloom.formats.adapter import CONFIG_FILE, WEIGHTS_FILE, projections, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.formats.hf.export import write_checkpoint
from deltaloom.formats.merge import with_lora
from deltaloom.formats.publish import publish
from scripts.oracle import SCRIPTS, convert_to_gguf, oracle_parser, write_record
from scripts.oracle import relative_error as error
from tests.formats import adapters
from tests.formats.adapters import logits, logits_with

LIMIT = 1e-3

Oracle = Callable[..., np.ndarray]  # Takes the arguments of `torch_adapters.answer`.
Check = tuple[str, float, float]  # What was compared, the error, and its limit.


def record_peft(oracle: Oracle, folder: Path, adapter: Path, settings: dict) -> tuple[dict, np.ndarray]:
    """Has PEFT save an adapter: once to learn its tensors, and again with seeded values in them."""
    oracle(model=folder, adapter=adapter, create=settings)
    shapes = {name: values.shape for name, values in load_file(adapter / WEIGHTS_FILE).items()}
    save_file({name: adapters.factor(name, shape) for name, shape in shapes.items()}, values := adapter / "values")
    expected = oracle(model=folder, adapter=adapter, create=settings, values=values)
    config = json.loads((adapter / CONFIG_FILE).read_text()) | {"base_model_name_or_path": folder.name}
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    modules = {
        name.partition("layers.")[2].partition(".lora_")[0]: (shapes[name.replace("_A", "_B")][0], *shape)
        for name, shape in sorted(shapes.items())
        if ".lora_A." in name
    }
    kept = expected[adapters.KEPT].round(4).tolist()
    return {"config": config, "modules": modules, "largest": round(np.abs(expected).max(), 4), "logits": kept}, expected


def checks(
    oracle: Oracle, convert: Callable[[Path, Path], None], work: Path, model: str, record: dict
) -> Iterator[Check]:
    folder, file = adapters.write_model(work, model)
    if model == "tiny-hybrid":  # The demo's quantisation would hide a small error.
        convert(folder, file := work / "tiny.gguf")
    record[model], expected = record_peft(oracle, folder, theirs := work / "theirs", adapters.SETTINGS[model])
    write_record(adapters.RECORD, record)
    np.testing.assert_equal(adapters.peft_tensors(model), load_file(theirs / WEIGHTS_FILE))
    assert error(logits(folder), expected) > 100 * LIMIT, "the adapter does too little to tell"

    for form, path in ("safetensors", folder), ("GGUF", file):
        yield f"PEFT's adapter, on our {form}", error(logits(path, adapter=theirs), expected), LIMIT
        source = open_checkpoint(path)
        with publish(ours := work / form) as draft:
            write_adapter(draft, adapter := adapters.random_adapter(source), source)
        found = logits_with(path, {name: with_lora(source.tensors[name], lora) for name, lora in adapter.items()})
        yield f"our adapter for the {form}, in PEFT", error(found, oracle(model=folder, adapter=ours)), LIMIT

    merged = merge(folder, theirs, work / "merged", float32=True).out
    yield "merged, in transformers", error(oracle(model=merged, dtype="auto"), expected), 1e-5
    changed = adapters.shaken(open_checkpoint(folder))
    with publish(full := work / "full") as draft:
        write_checkpoint(draft, folder, changed, keep_types=False)
    reloaded = oracle(model=full, dtype="auto")
    yield "every weight changed, in transformers", error(logits_with(folder, changed), reloaded), LIMIT

    if model == "tiny-hybrid":
        oracle(model=folder, adapter=theirs, merged=(rounded := work / "rounded"))
        share = unlike(merge(folder, theirs, work / "bf16").out, rounded)
        yield "share of merged BF16 weights unlike PEFT's", share, 1e-4
    if model == "qwen3_5_moe":
        expected = oracle(model=folder, multimodal=True, adapter=ours)
        yield "our adapter, in the multimodal class", error(found, expected), LIMIT
        settings = {"lora_alpha": 2, "target_modules": adapters.SETTINGS[model]["target_modules"] + r"|.*\.qkv"}
        expected = oracle(model=folder, multimodal=True, adapter=(both := work / "multimodal"), create=settings)
        assert any(".visual." in name for name in load_file(both / WEIGHTS_FILE))
        yield "the multimodal class's adapter, on our GGUF", error(logits(file, adapter=both), expected), LIMIT


def unlike(one: Path, other: Path) -> float:
    shutil.copy(one / "tokenizer.json", other)
    ours, theirs = open_checkpoint(one), open_checkpoint(other)
    names = projections(ours.spec, ours.tensors)
    return np.concatenate([ours.tensors[name].array() != theirs.tensors[name].array() for name in names], None).mean()


def main() -> None:
    parser = oracle_parser(__doc__)
    parser.add_argument("llama_cpp", type=Path)
    args = parser.parse_args()
    command = [args.oracle, SCRIPTS / "torch_adapters.py"]
    convert = partial(convert_to_gguf, args.oracle, args.llama_cpp)

    record, passed = {}, True
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def oracle(**request: object) -> np.ndarray:
            print(json.dumps(request | {"tokens": adapters.TOKENS}, default=str), file=process.stdin, flush=True)
            return np.array(json.loads(process.stdout.readline() or sys.exit("the oracle failed")))

        for model in adapters.SETTINGS:
            with tempfile.TemporaryDirectory() as work:
                for what, found, limit in checks(oracle, convert, Path(work), model, record):
                    print(f"{model}: {what}: {found:.1e}{'' if found <= limit else f', over {limit:.0e}'}", flush=True)
                    passed &= found <= limit
    sys.exit(not passed)


if __name__ == "__main__":
    main()
