"""PEFT's adapter_config.json: the rank and scale of each module, and the settings that ask for more than plain LoRA."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from deltaloom.formats.fields import Fields

T = TypeVar("T")

MERGE_IN_PEFT = "Merge the adapter with PEFT's merge_and_unload(), and run the model that it saves."

_MOST_RANK = 4096
_MOST_PATTERNS = 4096
_MOST_PATTERN_LENGTH = 256
_MOST_EXPRESSIONS = 64  # Patterns that are more than a name. One can take 60 ms to compile.
_NAME = re.compile(r"(?:[\w.^$]|\\\.)*")
_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias in the adapter",
    "modules_to_save": "a module that is trained whole",
    "trainable_token_indices": "a trained embedding",
    "target_parameters": "LoRA on bare parameters, such as routed experts,",
    "layer_replication": "repeating layers",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base weights, and the adapter is relative to those.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def check_plain_lora(config: Fields) -> None:
    if (kind := config.get("peft_type", str)) != "LORA":
        raise config.error(f"the adapter is of type {reprlib.repr(kind)}, and only LORA is supported. {MERGE_IN_PEFT}")
    for key, feature in _REFUSED.items():
        if value := config.values.get(key):
            raise config.error(f"{feature} is not supported ({key} = {reprlib.repr(value)}). {MERGE_IN_PEFT}")
    config.require("task_type", "CAUSAL_LM")
    config.require("bias", "none", "all", "lora_only")  # These models have no biases. One in the weights is refused.
    if "init_lora_weights" in config and (start := config.values["init_lora_weights"]) not in _PLAIN_STARTS:
        raise config.error(
            f"init_lora_weights = {reprlib.repr(start)} is not supported, as it changes the base weights too. "
            "In PEFT, merge the adapter, or save it as plain LoRA with path_initial_model_for_weight_conversion."
        )


def ranks_and_scales(config: Fields, modules: Collection[str]) -> dict[str, tuple[int, float]]:
    """For modules with these full names in transformers' model."""
    ranks = _by_module(config, "r", "rank_pattern", _rank, modules)
    alphas = _by_module(config, "lora_alpha", "alpha_pattern", _alpha, modules)
    stabilised = config.get("use_rslora", bool, False)
    return {name: (rank, alphas[name] / (math.sqrt(rank) if stabilised else rank)) for name, rank in ranks.items()}


def lora_settings(base: str, modules: Mapping[str, tuple[int, float]]) -> dict[str, object]:
    """The config for modules of these ranks and scales, which are named from `layers.N.` on."""
    ranks = {name: rank for name, (rank, _) in modules.items()}
    alphas = {name: _whole(rank * scale) for name, (rank, scale) in modules.items()}
    [((rank, alpha), _)] = Counter(zip(ranks.values(), alphas.values(), strict=True)).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "rank_pattern": {name: each for name, each in ranks.items() if each != rank},
        "alpha_pattern": {name: each for name, each in alphas.items() if each != alpha},
        "target_modules": list(modules),
    }


def _whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-15) else number


def _rank(fields: Fields, key: str) -> int:
    return fields.integer(key, most=_MOST_RANK)


def _alpha(fields: Fields, key: str) -> float:
    if abs(alpha := fields.number(key)) > 1e15:
        raise fields.wrong(key, "a number from -1e15 to 1e15")
    return alpha


def _by_module(
    config: Fields, key: str, patterns_key: str, read: Callable[[Fields, str], T], modules: Collection[str]
) -> dict[str, T]:
    """A setting, or the value of the first pattern that matches the end of the module's name."""
    patterns = config.section(patterns_key)
    if len(patterns.values) > _MOST_PATTERNS or any(len(each) > _MOST_PATTERN_LENGTH for each in patterns.values):
        raise config.wrong(patterns_key, f"at most {_MOST_PATTERNS} patterns of {_MOST_PATTERN_LENGTH} characters")
    if sum(not _NAME.fullmatch(each) for each in patterns.values) > _MOST_EXPRESSIONS:
        raise config.wrong(patterns_key, f"names of modules, and at most {_MOST_EXPRESSIONS} regular expressions")
    values = dict.fromkeys(modules, read(config, key))
    for pattern in reversed(list(patterns.values)):
        values |= dict.fromkeys(filter(_matcher(pattern, config), modules), read(patterns, pattern))
    return values


def _matcher(pattern: str, config: Fields) -> Callable[[str], bool]:
    """pydantic's regular expressions take linear time. With `re`, one pattern in a download could hang the load."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$")).isinstance_python
    except SchemaError as error:
        raise config.error(f"the pattern {pattern!r} is malformed or too large, or has look-around") from error
