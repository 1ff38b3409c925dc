"""/v1/completions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Any

from pydantic import Field

from deltaloom.chat.reply import Piece, Reply
from deltaloom.engine.scores import Score
from deltaloom.errors import RequestError
from deltaloom.llm import LLM
from deltaloom.server.dialects.choices import MOST_COPIES, ChoicesBody, ChoicesWriter
from deltaloom.server.dialects.fields import TokenIds, Unsupported
from deltaloom.server.dialects.scores import LEAST_LOGPROB, score_table, token_text
from deltaloom.server.job import Event, Job, Json

DEFAULT_MAX_TOKENS = 16  # OpenAI's, when the field is left out.


class CompletionBody(ChoicesBody):
    """OpenAI's completions: raw prompts, with no chat template."""

    prompt: Annotated[list[TokenIds | str], Field(fail_fast=True)] | TokenIds | str
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    suffix: Unsupported = None

    def job(self, llm: LLM) -> Job:
        copies = self.n or 1
        if (self.best_of or 1) > copies:
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and choose among them")
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Sequence[Any] = self.prompt if several else [self.prompt]
        if len(prompts) * copies > MOST_COPIES:
            raise RequestError(f"a request may have at most {MOST_COPIES} choices, counting n for each prompt")
        score_prompt = bool(self.echo) and self.logprobs is not None
        settings = {"max_tokens": self.max_tokens, "logprobs": self.logprobs, "score_prompt": score_prompt}
        settings |= self.sampling() | self.answer_format()
        return Job(prompts, settings, CompletionWriter(llm, self), bool(self.stream), copies, echo=bool(self.echo))


class CompletionWriter(ChoicesWriter):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, llm: LLM, body: CompletionBody) -> None:
        super().__init__(llm, body)
        self._echo, self._scored = bool(body.echo), body.logprobs is not None
        self._prompts: Sequence[Sequence[int]] = ()
        self._offsets: Counter[int] = Counter()  # The characters that each choice's tokens have made so far.

    def opening(self, prompts: Sequence[Sequence[int]]) -> Iterable[Event]:
        self._prompts = prompts
        if self._echo and not self._scored:
            for index, prompt in enumerate(prompts):
                yield self._chunk(_choice(index, self._llm.detokenize(prompt)))

    def piece(self, index: int, piece: Piece) -> Iterable[Event]:
        if self._echo and self._scored:  # The prompt's scores go first but come with the reply, so all waits for that.
            if piece.reply:
                yield self._chunk(self._choice(index, self._prompts[index], piece.reply))
        elif piece.text or piece.scores or piece.reply:
            finish = piece.reply.finish_reason if piece.reply else None
            yield self._chunk(_choice(index, piece.text, self._logprobs(index, piece.scores), finish))

    def ping(self) -> Iterable[Event]:
        return [self._chunk(_choice(0, ""))]

    def _choice(self, index: int, prompt: Sequence[int], reply: Reply) -> Json:
        if not self._echo:
            return _choice(index, reply.text, self._logprobs(index, reply.scores), reply.finish_reason)
        logprobs = self._logprobs(index, [*reply.prompt_scores, *reply.scores], unscored=prompt[:1])
        return _choice(index, self._llm.detokenize(prompt) + reply.text, logprobs, reply.finish_reason)

    def _logprobs(self, index: int, scores: Sequence[Score], unscored: Sequence[int] = ()) -> Json | None:
        if not self._scored:
            return None
        tokens, offsets, nulls = [*unscored, *(score.token for score in scores)], [], [None] * len(unscored)
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._llm.token_bytes(token))
        return {
            "tokens": (token_text(self._llm, token) for token in tokens),
            "text_offset": offsets,
            "token_logprobs": [*nulls, *(max(score.logprob, LEAST_LOGPROB) for score in scores)],
            "top_logprobs": chain(nulls, (score_table(self._llm, score) for score in scores)),
        }


def _choice(index: int, text: str, logprobs: Json | None = None, finish: str | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}
