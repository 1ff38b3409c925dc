"""Logprobs in OpenAI's forms."""

from collections.abc import Iterator, Sequence
from itertools import starmap

from deltaloom.engine.scores import Score
from deltaloom.llm import LLM
from deltaloom.server.job import Json

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def token_text(llm: LLM, token: int) -> str:
    """Part of a character is spelt in bytes, so that two such tokens never look the same."""
    data = llm.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ScoreEntries:
    """As chat completions and responses have them. Each is made as it is written, since all would take megabytes."""

    def __init__(self, llm: LLM, scores: Sequence[Score]) -> None:
        self._llm, self._scores = llm, scores

    def __iter__(self) -> Iterator[Json]:
        for score in self._scores:
            yield self._entry(score.token, score.logprob) | {"top_logprobs": [*starmap(self._entry, score.top)]}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = token_text(self._llm, token), list(self._llm.token_bytes(token))
        return {"token": text, "bytes": data, "logprob": max(logprob, LEAST_LOGPROB)}


def score_table(llm: LLM, score: Score) -> dict[str, float]:
    """As completions have it: the alternatives, and the token itself. Of two with one text, the likelier stays."""
    table: dict[str, float] = {}
    for token, logprob in [*score.top, (score.token, score.logprob)]:
        table.setdefault(token_text(llm, token), max(logprob, LEAST_LOGPROB))
    return table
