"""Runs the checks in turn, and gathers what a bug ticket needs. A report has no path, and none of the user's text."""

import math
import platform
from collections import Counter
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from deltaloom.backends.backend import backend
from deltaloom.check.answers import NEW_TOKENS, PROMPT_TOKENS, Perplexity, compare_ways, measure_perplexity
from deltaloom.check.layers import LayerError, compare_layers
from deltaloom.check.weights import find_damage
from deltaloom.engine.sizing import fit
from deltaloom.errors import ModelError, OptionError
from deltaloom.formats.checkpoint import ModelFiles, open_checkpoint
from deltaloom.llm import LLM
from deltaloom.options import EngineOptions
from deltaloom.options.text import size_text
from deltaloom.progress import Progress, silent

WINDOW = 512
LARGEST_TEXT_BYTES = 16 << 20

SAMPLE = (
    "Water boils at a lower temperature on a mountain than it does at sea level, because the air presses on it less. "
    "For the same reason, rice and beans take longer to cook there, and many people who live at high altitudes use a "
    "pressure cooker. The lid of the cooker traps the steam, the pressure inside rises, and the water can then become "
    "hotter than it could in an open pot. A small valve lets some of the steam escape, so that the pressure never "
    "becomes dangerous. When the food is ready, the cook takes the pot off the heat and waits for it to cool down "
    "before opening the lid."
)


@dataclass(frozen=True)
class CheckReport:
    """The checks that need whole weights are left out if `damage` is found. `types` gives each one's bytes."""

    model: str
    architecture: str
    types: dict[str, int]
    machine: dict[str, str]
    damage: dict[str, str]
    layers: list[LayerError] = field(default_factory=list)
    finite: bool | None = None  # Whether the model's logits were numbers.
    same_bits: dict[str, bool | None] = field(default_factory=dict)
    perplexity: Perplexity | None = None
    drafted: int = 0  # By the MTP head.
    accepted: int = 0

    @property
    def passed(self) -> bool:
        verdicts = not self.damage, self.finite, *(layer.passed for layer in self.layers), *self.same_bits.values()
        return False not in verdicts


def check_model(
    name: str, options: EngineOptions, text: Path | None = None, progress: Progress = silent
) -> CheckReport:
    """`text` is a file to measure perplexity on, instead of the built-in paragraph."""
    words = _read_text(text) if text else SAMPLE
    model = open_checkpoint(name, quant=options.get("quant"), mtp=options.get("mtp"))
    tokenizer = model.load_tokenizer()
    sample, tokens = tokenizer.encode(SAMPLE), tokenizer.encode(words, special=False)
    if len(tokens) < 2:
        raise OptionError(f"{text} has too little text to measure perplexity on")
    options = _with_defaults(options, model)
    fitted = fit(model.spec, model.tensors, options)
    types: Counter[str] = Counter()
    for tensor in model.tensors.values():
        types[tensor.dtype.name] += tensor.rows * tensor.row_bytes
    machine = {
        "deltaloom": version("deltaloom"),
        "Python": platform.python_version(),
        "system": platform.platform(),
        "device": backend(fitted.device).describe(),
        "threads": str(fitted.threads),
    }
    # Quantising would hide a hole, and refuse a NaN without a report.
    stored = open_checkpoint(name, mtp=options.get("mtp")) if options.get("quant") else model
    damage = find_damage(stored.tensors, fitted.threads, progress)
    report = CheckReport(Path(model.name).name, model.spec.architecture, dict(types.most_common()), machine, damage)
    if damage:
        return report
    with LLM(name, progress=progress, **options) as llm:
        try:
            reply, same_bits = compare_ways(llm, sample)
        except ModelError:  # The engine blames the file for logits that are not numbers. The layers can tell more.
            report = replace(report, finite=False)
        else:
            perplexity = measure_perplexity(llm, tokens, progress)
            finite = not math.isnan(perplexity.value)
            report = replace(report, finite=finite, same_bits=same_bits, perplexity=perplexity)
            if fitted.capacity.shortlist:
                report = replace(report, drafted=reply.usage.drafted_tokens, accepted=reply.usage.accepted_tokens)
    return replace(report, layers=list(compare_layers(model, fitted, options.get("kv") or "f16", sample, progress)))


def _with_defaults(options: EngineOptions, model: ModelFiles) -> EngineOptions:
    """Room for two sequences, and one draft in every step, since a first draft's chance is the usual figure.

    There is no cache folder: it would spare the first answer its prompt, and lose the user's checkpoints to ours.
    """
    defaults: EngineOptions = {"context": min(WINDOW, model.spec.max_context), "slots": 2, "snapshots": 3, "draft": 1}
    if model.spec.mtp:
        defaults["drafter"] = "mtp"
    options = defaults | options
    options["cache_dir"] = None
    if (options.get("context") or 0) < PROMPT_TOKENS + NEW_TOKENS:
        raise OptionError(f"the check needs a context of {PROMPT_TOKENS + NEW_TOKENS} tokens or more")
    return options


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_TEXT_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # As UTF-16 with no BOM has.
        raise OptionError(f"{path} is not UTF-8 text; save it as that")
    if len(text.encode()) > LARGEST_TEXT_BYTES:
        raise OptionError(f"{path} has more than {size_text(LARGEST_TEXT_BYTES)} of text; give a part of it")
    return text.strip()
