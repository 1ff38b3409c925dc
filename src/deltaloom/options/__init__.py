"""Every option that a user sets, defined once for the Python API and the command line.

An option that is left out, or None, takes its default. This package imports nothing slow, since `--help` needs it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

Device = Literal["auto", "cpu", "vulkan", "reference"]
TrainingDevice = Literal["auto", "cpu", "reference"]
Quant = Literal["q8", "q6", "q4"]
Kv = Literal["f16", "q8"]
Drafter = Literal["auto", "mtp", "lookup"]
Decay = Literal["cosine", "linear", "none"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MOST_DRAFTS = 16
KEY_VARIABLE = "DELTALOOM_API_KEY"
NO_ADAPTER = "none"  # The name by which a request asks for the base model.

# These keep an edited logit far inside float32, even after a frequency penalty for each token of a full context.
LARGEST_PENALTY = 1000
LARGEST_BIAS = 10_000


@dataclass(frozen=True)
class Option:
    """An option's help line and, for a number, its range. A `size` is a number of bytes, or text such as 6G.

    An option with `words` takes one of them, or a whole number. A `nested` value is checked by the code that reads it.
    """

    help: str
    low: float | None = None
    high: float | None = None
    size: bool = False
    words: tuple[str, ...] = ()
    nested: bool = False


class ComputeOptions(TypedDict, total=False):
    """What serving and training share."""

    threads: Annotated[int | None, Option("Compute threads. Default: one for each usable fast core.", 1, 1024)]
    memory: Annotated[
        str | int | None, Option("The memory budget, such as 6G. Default: a safe share of what is free.", size=True)
    ]
    quant: Annotated[Quant | None, Option("Quantise float weights on load.")]
    chat_template: Annotated[Path | str | None, Option("A Jinja file to use in place of the model's template.")]


class EngineOptions(ComputeOptions, total=False):
    device: Annotated[Device | None, Option("Where to compute. Default: auto, a GPU if one can run the model.")]
    context: Annotated[int | None, Option("The most tokens in one sequence. Default: what fits in memory.", 2)]
    slots: Annotated[int | None, Option("Sequences in one step. Default: what fits, up to 8; 1 for run.", 1, 256)]
    kv: Annotated[Kv | None, Option("How keys and values are kept; q8 takes half the memory. Default: f16.")]
    draft: Annotated[
        str | int | None,
        Option("Tokens to guess ahead: auto, off or a number. Default: auto.", 1, MOST_DRAFTS, words=("auto", "off")),
    ]
    drafter: Annotated[
        Drafter | None, Option("What guesses: the model's MTP head, or a lookup in the context. Default: auto, both.")
    ]
    snapshots: Annotated[
        int | None, Option("States that the prefix cache keeps; 0 turns it off. Default: what fits.", 0, 65_536)
    ]
    cache_dir: Annotated[Path | str | None, Option("Keep checkpoints of conversations in this folder too.")]
    cache_size: Annotated[str | int | None, Option("The most that the cache folder holds. Default: 8G.", size=True)]
    mtp: Annotated[Path | str | None, Option("An mtp-*.gguf file with the model's MTP head. Default: one beside it.")]
    adapter: Annotated[
        Sequence[Path | str] | Mapping[str, Path | str] | Path | str | None,
        Option("A LoRA adapter in PEFT's format, as DIR or NAME=DIR. Repeatable.", nested=True),
    ]


class SamplingOptions(TypedDict, total=False):
    temperature: Annotated[float | None, Option("0 always takes the likeliest token.", 0, 1000)]
    top_k: Annotated[int | None, Option("Keep this many of the likeliest tokens; 0 keeps all.", 0)]
    top_p: Annotated[float | None, Option("Keep the likeliest tokens up to this total probability.", 0, 1)]
    min_p: Annotated[float | None, Option("Keep tokens at least this fraction as likely as the best.", 0, 1)]
    repetition_penalty: Annotated[
        float | None,
        Option("Scale down the logits of tokens in the prompt or answer; 1 is off.", 0.001, LARGEST_PENALTY),
    ]
    presence_penalty: Annotated[
        float | None,
        Option("Subtract this from the logits of tokens in the answer.", -LARGEST_PENALTY, LARGEST_PENALTY),
    ]
    frequency_penalty: Annotated[
        float | None, Option("The same, once for each time that they occur.", -LARGEST_PENALTY, LARGEST_PENALTY)
    ]
    logit_bias: Annotated[Mapping[int, float] | None, Option("Add to the logits of these token ids.")]
    seed: Annotated[int | None, Option("The same seed gives the same answer. Default: a random one.")]


class GenerationOptions(SamplingOptions, total=False):
    max_tokens: Annotated[int | None, Option("The most tokens to generate. Default: until the context is full.", 0)]
    stop: Annotated[Sequence[str] | str | None, Option("End the answer before this text. Repeatable.")]
    ignore_eos: Annotated[bool | None, Option("Go on past the model's end-of-turn token.")]
    json_schema: Annotated[
        str | Mapping[str, Any] | None, Option("Answer in JSON that fits this JSON schema.", nested=True)
    ]
    regex: Annotated[str | None, Option("Answer with text that this regular expression matches in full.")]
    logprobs: Annotated[int | None, Option("Score each token, and this many of the best alternatives.", 0, 20)]
    score_prompt: Annotated[bool | None, Option("Score the prompt's tokens too.")]


class ThinkingOptions(TypedDict, total=False):
    effort: Annotated[Effort | None, Option("How hard to reason; none turns reasoning off.")]
    thinking_budget: Annotated[int | None, Option("End the reasoning after this many tokens.", 0)]


class ChatOptions(ThinkingOptions, total=False):
    think: Annotated[bool | None, Option("Reason before answering. Default: the template's choice.")]
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Option("Functions that the model may call.", nested=True)]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None, Option('auto, none, required, or {"name": ...}. Default: auto.', nested=True)
    ]
    parallel_tool_calls: Annotated[bool | None, Option("False ends the answer at its first call.")]
    template_kwargs: Annotated[Mapping[str, Any] | None, Option("More variables for the template.", nested=True)]
    continue_final: Annotated[bool | None, Option("Go on with the last message, which is the assistant's.")]


class RawSettings(GenerationOptions, total=False):
    adapter: Annotated[str | None, Option("A loaded adapter's name, or none. Default: the first that was given.")]


class Settings(RawSettings, ChatOptions, total=False):
    """All that one request can set."""


class TrainingOptions(ComputeOptions, total=False):
    device: Annotated[TrainingDevice | None, Option("Where to compute. Default: auto, the CPU.")]
    steps: Annotated[int | None, Option("Updates to make. Default: 3 epochs, and at least 60.", 1, 10**6)]
    epochs: Annotated[float | None, Option("Times to go through the data. With steps, the fewer.", 0.000001, 10**6)]
    batch: Annotated[int | None, Option("Samples in one step. Default: 8.", 1, 10**6)]
    lr: Annotated[float | None, Option("The peak learning rate. Default: by the model's width.", 0, 1e30)]
    warmup: Annotated[int | None, Option("Steps over which the rate rises. Default: a twentieth of them.", 0)]
    decay: Annotated[Decay | None, Option("How the rate then falls to zero. Default: cosine.")]
    clip: Annotated[float | None, Option("The largest norm of a step's gradient; 0 is off. Default: 1.", 0, 1e30)]
    weight_decay: Annotated[float | None, Option("AdamW's weight decay. Default: 0.", 0, 10)]
    rank: Annotated[int | None, Option("The adapter's rank. Default: 16.", 1, 1024)]
    alpha: Annotated[float | None, Option("Scale the adapter by alpha / rank. Default: twice the rank.", 0.001, 10**6)]
    adapter: Annotated[Path | str | None, Option("Start from the adapter in this folder.")]
    full: Annotated[bool | None, Option("Train every weight of a safetensors model, in place of an adapter.")]
    seed: Annotated[int | None, Option("Seeds the adapter, the split and the order. Default: 0.", 0, 2**32 - 1)]
    holdout: Annotated[
        float | None,
        Option("Records held out: a share below 1, or a count. Default: 5% of 50 or more, up to 100.", 0, 10**9),
    ]
    context: Annotated[int | None, Option("The most tokens in one sample. Default: the model's context.", 2)]
    cut: Annotated[bool | None, Option("Cut samples that are longer than the context, and do not refuse them.")]
    skip_bad: Annotated[bool | None, Option("Report bad records, and train on the others.")]
    raw: Annotated[bool | None, Option("Join each prompt and completion as they are, with no chat template.")]
    save_every: Annotated[int | None, Option("Steps between saves. Default: about a minute's worth.", 1)]
    resume: Annotated[bool | None, Option("Continue the run in the output folder, with its settings.")]
    overwrite: Annotated[bool | None, Option("Replace the adapter or model that the output folder holds.")]
