"""A conversation or a text to samples, with the token ids that serving would use."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from deltaloom.chat.prompt import PromptEncoder
from deltaloom.chat.template import ChatTemplate
from deltaloom.chat.tokens import refuse_far_too_long
from deltaloom.errors import ContextError, DataError, OptionError
from deltaloom.formats.checkpoint import ModelFiles
from deltaloom.train.forms import Conversation, Text
from deltaloom.train.learner import Sample

MOST_MESSAGES = 1000  # The template renders all that comes before each answer, which takes quadratic time.
_MOST_CUT_TOKENS = 1 << 20  # A longer turn is refused even if it could be cut.


class SampleEncoder:
    """A sample that is longer than `context` is refused or, with `cut`, cut. `cuts` counts those that were.

    `today` is the date for templates that print it, so that a run has the same samples whenever it is resumed.
    """

    def __init__(self, source: ModelFiles, template: str | None, context: int, today: datetime, *, cut: bool) -> None:
        self.cuts = 0
        self._name, self._tokenizer = source.name, source.load_tokenizer()
        self._context, self._cut, self._today = context, cut, today
        self._stops = self._tokenizer.stop_tokens
        eos = self._tokenizer.control_tokens.get(source.template_tokens.get("eos_token", ""))
        self._end = [eos] if eos in self._stops else sorted(self._stops)[:1]
        self._prompts = None
        if template:
            most = _MOST_CUT_TOKENS if cut else context
            self._prompts = PromptEncoder(ChatTemplate(template, source.template_tokens), self._tokenizer, most)

    def encode(self, example: Conversation | Text) -> list[Sample]:
        try:
            samples = list(self._text(example) if isinstance(example, Text) else self._conversation(example))
        except ContextError:
            raise self._too_long("far more") from None
        if not (scored := [sample for sample in samples if sample.scored.any()]):
            raise DataError(f"none of its first {self._context} tokens carries loss; raise --context")
        return scored

    def _text(self, text: Text) -> Iterator[Sample]:
        """As in any raw prompt, control tokens count. A text is cut into pieces, so nothing of it is lost."""
        if not self._cut:
            refuse_far_too_long(text.prompt + text.completion, self._tokenizer, self._context)
        prompt, bos = self._tokenizer.encode(text.prompt), self._tokenizer.bos
        tokens = prompt + self._tokenizer.encode(text.completion)
        if self._stops.isdisjoint(tokens[-2:]):  # A text that was rendered beforehand ends in one, and a newline.
            tokens += self._end
        opening = [] if bos is None or tokens[:1] == [bos] else [bos]
        tokens = opening + tokens
        scored = [False] * len(opening + prompt) + [True] * (len(tokens) - len(opening + prompt))
        self._must_cut(tokens)
        for start in range(0, len(tokens) - 1, self._context - 1):  # A piece opens with the last token of another.
            yield _sample(tokens[start : start + self._context], scored[start : start + self._context])

    def _conversation(self, conversation: Conversation) -> Iterator[Sample]:
        """Answers share a sample for as long as each prompt starts with all that went before.

        Templates that rewrite earlier turns, as Qwen's do to drop their reasoning, so get a sample for each question.
        """
        if not self._prompts:
            raise OptionError(f"the data has conversations, and {self._name} has no chat template; give it one")
        if len(conversation.messages) > MOST_MESSAGES:
            raise DataError(f"it has more than {MOST_MESSAGES} messages")
        tokens: list[int] = []
        scored: list[bool] = []
        for prompt, answer in self._prompts.exchanges(conversation.messages, conversation.settings, self._today):
            if prompt[: len(tokens)] != tokens:
                yield _sample(tokens, scored)
                scored = []
            ends = (at + 1 for at, token in enumerate(answer) if token in self._stops)
            answer = answer[:end] if (end := next(ends, 0)) else answer + self._end
            tokens = prompt + answer
            scored += [False] * (len(prompt) - len(scored)) + [True] * len(answer)
            if self._must_cut(tokens):
                break
        if not tokens:
            raise DataError("it has no answer to learn: an assistant's message that follows a user's")
        yield _sample(tokens[: self._context], scored[: self._context])

    def _must_cut(self, tokens: list[int]) -> bool:
        if (too_long := len(tokens) > self._context) and not self._cut:
            raise self._too_long(f"{len(tokens):,} tokens, more")
        self.cuts += too_long
        return too_long

    def _too_long(self, amount: str) -> DataError:
        return DataError(f"it has {amount} than the context of {self._context:,} tokens; raise --context, or use --cut")


def _sample(tokens: list[int], scored: list[bool]) -> Sample:
    return Sample(np.array(tokens, np.int32), np.array([False, *scored[1:]]))
