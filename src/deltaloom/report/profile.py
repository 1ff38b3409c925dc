"""Runs real requests through the engine while their kernels are timed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from deltaloom.backends.backend import backend
from deltaloom.backends.timeline import Timeline
from deltaloom.engine.request import Timings
from deltaloom.errors import OptionError
from deltaloom.llm import LLM
from deltaloom.options import EngineOptions, GenerationOptions
from deltaloom.progress import Progress
from deltaloom.report.limits import Limits, measure_limits
from deltaloom.report.sections import Section, section

DECODE_STEPS = 32
VERIFY_DEPTH = 3
VERIFY_WORDS = 64  # Tokens that a verified answer is held to. All are in its prompt, so a lookup always has a draft.
WARM_UP_TOKENS = 512  # Enough for the largest step.


@dataclass(frozen=True)
class ProfileReport:
    model: str
    hardware: str
    threads: int
    limits: Limits
    sections: Sequence[Section]

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "device": self.sections[0].timeline.device,
            "hardware": self.hardware,
            "threads": self.threads,
            "limits": self.limits.as_dict(),
            **{part.name: part.as_dict(self.limits) for part in self.sections},
        }


def report_profile(model: str, options: EngineOptions, tokens: int, steps: int, progress: Progress) -> ProfileReport:
    """Prefills `tokens`, decodes `steps` after them, and then verifies drafts, unless the `options` turn those off."""
    depth = options.get("draft") or "auto"
    depth = VERIFY_DEPTH if depth == "auto" else depth
    context = max(tokens, VERIFY_WORDS) + steps + 1
    if (options.get("context") or context) < context:
        raise OptionError(f"this profile needs a context of {context}; raise --context, or lower --tokens or --steps")
    options = {"context": context, "slots": 1, **options, "snapshots": 0, "cache_dir": None}  # No prompt is cached.
    with LLM(model, progress=progress, **options | {"draft": "off"}) as llm:
        sections = list(_plain(llm, tokens, steps))
    device = sections[0].timeline.device
    limits = measure_limits(device, llm.threads, progress)
    if depth != "off":
        with LLM(model, progress=progress, **options | {"draft": depth, "device": device}) as llm:
            sections.append(_verify(llm, steps))
    limits |= measure_limits(device, llm.threads, progress)
    hardware = backend(device).describe() if device == "cpu" else f"{device}, {sections[0].timeline.tracks[0].name}"
    return ProfileReport(llm.name, hardware, llm.threads, limits, sections)


def _plain(llm: LLM, tokens: int, steps: int) -> Iterator[Section]:
    draws = random.Random(0)
    _timed(llm, draws.choices(range(llm.vocab), k=min(tokens, WARM_UP_TOKENS)), {"max_tokens": 2})
    timeline, prompt, answer, timings = _timed(
        llm, draws.choices(range(llm.vocab), k=tokens), {"max_tokens": steps + 1}
    )
    yield section("prefill", timeline, prompt, timings.prefill_seconds)
    yield section("decode", timeline, answer, timings.decode_seconds)


def _verify(llm: LLM, steps: int) -> Section:
    words = random.Random(0).sample(range(llm.vocab), min(VERIFY_WORDS, llm.vocab))
    held: GenerationOptions = {"logit_bias": dict.fromkeys(words, 100), "temperature": 5, "seed": 0}
    _timed(llm, words, {**held, "max_tokens": min(steps + 1, 8)})
    timeline, _, answer, timings = _timed(llm, words[::-1], {**held, "max_tokens": steps + 1})
    return section("verify", timeline, answer, timings.decode_seconds)


def _timed(llm: LLM, prompt: list[int], settings: GenerationOptions) -> tuple[Timeline, range, range, Timings]:
    """Also the runs up to the first token and those after it, and the engine's own times for both."""
    replies = []
    settings = {"temperature": 0, "ignore_eos": True, **settings}
    timeline = llm.time_kernels(lambda: replies.append(llm.generate(prompt, **settings)))
    sampling = [index for index, run in enumerate(timeline.runs) if run.extent.outputs]
    return timeline, range(sampling[0] + 1), range(sampling[0] + 1, sampling[-1] + 1), replies[0].timings
