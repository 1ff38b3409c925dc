#!/usr/bin/env python3
"""The half of peft_parity.py that needs torch, transformers and PEFT, and so runs in another Python.

It reads one JSON request a line, and answers each with a line of float32 logits.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

TO_MULTIMODAL = {r"^model\.layers": "model.language_model.layers"}
TOY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


def load(folder: str, dtype: str, multimodal: bool) -> torch.nn.Module:
    if multimodal:  # The seeded models have no vision tower, so it gets a random one.
        config = transformers.AutoConfig.from_pretrained(folder)
        config.vision_config = type(config.vision_config)(**TOY_TOWER)
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, config=config, dtype=dtype)
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not loading["missing_keys"], loading["missing_keys"]
    return model


def answer(model, tokens, dtype="float32", multimodal=False, adapter=None, create=None, values=None, merged=None):
    """`create` is the settings for a new `adapter`, to save. `merged` is where to save the merged model, in BF16."""
    model = load(model, dtype, multimodal)
    assert model.dtype == torch.float32, model.dtype
    if create:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **create))
        if values:
            set_peft_model_state_dict(model, load_file(values))
        model.save_pretrained(adapter)
    elif adapter:
        model = PeftModel.from_pretrained(model, adapter, key_mapping=TO_MULTIMODAL if multimodal else None)
        stored = load_file(Path(adapter) / "adapter_model.safetensors")
        assert len(get_peft_model_state_dict(model, save_embedding_layers=False)) == len(stored)
    with torch.inference_mode():
        logits = model.eval()(torch.tensor([tokens]), use_cache=False).logits[0]
    if merged:
        model.merge_and_unload().to(torch.bfloat16).save_pretrained(merged)
    return logits.tolist()


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", ".*missing adapter keys")
    torch.manual_seed(0)
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
