"""One entry adds a model. This one is for Phi-4, whose layers are Llama's with two fused matrices."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from deltaloom.errors import ModelError
from deltaloom.formats import architectures
from deltaloom.formats.adapter import WEIGHTS_FILE, write_adapter
from deltaloom.formats.architecture_terms import Architecture, PreTokenizer, Stored, in_turn, matrices, norms
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.report.plan import report_plan
from tests.formats.adapters import logits, random_adapter
from tests.formats.files import LLAMA_METADATA, changed, llama_weights, write_gguf, write_llama_folder

PHI = Architecture(
    title="Phi-4",
    name="phi3",
    model_types=("phi3",),
    tensors=matrices({"embed_tokens": "token_embd", "lm_head": "output"}) | norms({"norm": "output_norm"}),
    layer_tensors={
        "attention": {
            **norms({"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}),
            **matrices({"self_attn.o_proj": "attn_output", "mlp.down_proj": "ffn_down"}),
            "self_attn.qkv_proj": Stored(
                "self_attn.qkv_proj.weight",
                "attn_qkv.weight",
                weave=in_turn("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            ),
            "mlp.gate_up_proj": Stored(
                "mlp.gate_up_proj.weight", "ffn_up.weight", weave=in_turn("mlp.gate_proj", "mlp.up_proj")
            ),
        }
    },
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    pre_tokenizers={"dbrx": PreTokenizer(architectures.pre_tokenizers()["llama-bpe"].patterns)},
)


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A Llama, and the same weights as a Phi in each container."""
    monkeypatch.setattr(architectures, "ARCHITECTURES", (*architectures.ARCHITECTURES, PHI))
    weights, fusing = llama_weights(), {}
    for module, parts in {"self_attn": ("q", "k", "v"), "mlp": ("gate", "up")}.items():
        names = [f"model.layers.0.{module}.{part}_proj.weight" for part in parts]
        whole = f"model.layers.0.{module}.{'qkv' if 'q' in parts else 'gate_up'}_proj.weight"
        fusing |= dict.fromkeys(names) | {whole: np.vstack([weights[name] for name in names])}
    folder = write_llama_folder(tmp_path / "phi", {"model_type": "phi3", "rms_norm_eps": None}, fusing)

    rename = gguf.get_tensor_name_map(gguf.MODEL_ARCH.PHI3, 1).get_name
    tensors = {rename(name, try_suffixes=[".weight"]): values for name, values in changed(weights, fusing).items()}
    metadata = {key.replace("llama.", "phi3."): value for key, value in LLAMA_METADATA.items()}
    metadata |= {"general.architecture": "phi3", "tokenizer.ggml.pre": "dbrx"}
    return write_llama_folder(tmp_path / "llama"), folder, write_gguf(tmp_path / "phi.gguf", metadata, tensors)


def test_it_runs_from_both_containers_and_is_planned_from_its_config(models):
    llama, folder, file = models
    for model in folder, file:
        np.testing.assert_array_equal(logits(model), logits(llama))
    assert open_checkpoint(file).load_tokenizer().encode("ab") == [256]
    plans = (report_plan(str(each / "config.json"), {"device": "reference"}).fitted.plan for each in (llama, folder))
    assert len({tuple(plan.used) for plan in plans}) == 1


def test_its_adapters_are_for_its_own_fused_modules(models, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    source = open_checkpoint(models[2])
    write_adapter(adapter, random_adapter(source), source)
    modules = {name.split(".")[-3] for name in load_file(adapter / WEIGHTS_FILE)}
    assert modules == {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
    assert not np.allclose(logits(models[1], adapter=adapter), logits(models[1]))


def test_a_refusal_offers_it(models):
    with pytest.raises(ModelError, match=r"Llama \(llama\), Phi-4 \(phi3\)"):
        open_checkpoint(write_llama_folder(models[0], {"model_type": "gpt2"}))
