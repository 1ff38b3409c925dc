"""Compares the speed that `deltaloom plan` predicts with that of real calls, and fails if they differ by over 25%.

    python scripts/check_forecast.py MODEL...

The two take turns, since a machine's bandwidth drifts. Each figure is a median over the rounds.
"""

import random
import sys
from statistics import median
from time import perf_counter

import typer

from deltaloom import LLM
from deltaloom.options import EngineOptions
from deltaloom.progress import silent
from deltaloom.report.limits import QUICK_PASSES, measure_limits
from deltaloom.report.plan import DECODE_LENGTH, PREFILL_TOKENS, report_plan
from deltaloom.report.speed import forecasts

OPTIONS: EngineOptions = {"device": "cpu", "context": 2 * PREFILL_TOKENS, "slots": 1, "draft": "off"}
CALLS = {"prefill": (PREFILL_TOKENS, 1), "decode": (1, 2 * DECODE_LENGTH)}  # Tokens of the prompt and of the answer.
TOLERANCE = 0.25


def rate(llm: LLM, prompt: int, answer: int) -> float:
    tokens, start = random.choices(range(llm.vocab), k=prompt), perf_counter()
    llm.generate(tokens, max_tokens=answer, temperature=0, ignore_eos=True)
    return max(prompt, answer) / (perf_counter() - start)


def compare(model: str, rounds: int) -> list[float]:
    """Prints a row for each workload, and returns their ratios."""
    report = report_plan(model, OPTIONS)
    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in CALLS}
    with LLM(model, **OPTIONS) as llm:
        rate(llm, PREFILL_TOKENS // 2, 2)
        for _ in range(rounds):
            for forecast in forecasts(report, measure_limits("cpu", llm.threads, silent, QUICK_PASSES)):
                pairs[forecast.name].append((forecast.rate, rate(llm, *CALLS[forecast.name])))
    ratios = {name: median(predicted / measured for predicted, measured in rates) for name, rates in pairs.items()}
    for name, rates in pairs.items():
        predicted, measured = map(median, zip(*rates, strict=True))
        print(f"| {report.model} | {name} | {predicted:,.1f} | {measured:,.1f} | {ratios[name]:.2f} |", flush=True)
    return list(ratios.values())


def main(models: list[str], rounds: int = 3) -> None:
    print("| model | workload | predicted, tokens/s | measured | ratio |\n|---|---|--:|--:|--:|")
    ratios = [ratio for model in models for ratio in compare(model, rounds)]
    sys.exit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    typer.run(main)
