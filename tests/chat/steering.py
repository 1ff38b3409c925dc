"""Stands in for a model under a guide."""

from functools import cached_property

import numpy as np

from deltaloom.chat.guide import Guides, is_formatted
from deltaloom.chat.messages import tool_use
from deltaloom.chat.parser import ReplyParser


def tool(name, properties=None, **schema):
    parameters = {"parameters": {"type": "object", "properties": properties, **schema}} if properties else {}
    return {"type": "function", "function": {"name": name, **parameters}}


class Steering:
    def __init__(self, tokenizer, vocab):
        self.tokenizer, self.vocab, self.guides = tokenizer, vocab, Guides(tokenizer, vocab)
        self.stop = min(tokenizer.stop_tokens)

    def guide(self, thinking=False, xml=True, **settings):
        return self.guides.make(settings, thinking, tool_use(settings, xml))

    def allowed(self, guide):
        if (mask := guide.mask()) is None:
            return np.ones(self.vocab, bool)
        assert len(mask) == -(-self.vocab // 32)
        return np.unpackbits(mask.view(np.uint8), count=self.vocab, bitorder="little").view(bool)

    def write(self, guide, text):
        """Writes a text in the longest tokens that the guide allows, and says whether all of it went through."""
        rest = text.encode()
        while rest:
            allowed = self.allowed(guide)
            fits = (self._spelt.get(rest[:length]) for length in range(min(len(rest), 24), 0, -1))
            if (token := next((token for token in fits if token is not None and allowed[token]), None)) is None:
                return False
            guide.advance(token)
            rest = rest.removeprefix(self.tokenizer.vocabulary.token_bytes(token))
        return True

    def accepts(self, text, **settings):
        guide = self.guide(**settings)
        return self.write(guide, text) and self.allowed(guide)[self.stop]

    def babble(self, rng, thinking=False, xml=True, **settings):
        """The parts of a random reply, from a model that now and then tries to close whatever is open."""
        guide, token_ids, plan = self.guide(thinking, xml, **settings), [], []
        while not token_ids or token_ids[-1] not in self.tokenizer.stop_tokens:
            assert len(token_ids) < 5000, self.tokenizer.decode(token_ids)
            allowed = self.allowed(guide)
            if not (plan and allowed[plan[0]]):
                ends = [*map(self.tokenizer.encode, ["</think>", "\n</parameter>\n", '"', "]", "}", ","]), [self.stop]]
                ends = [end for end in ends if allowed[end[0]] and rng.random() < 0.3]
                plan = rng.choice(ends) if ends else [int(rng.choice(np.flatnonzero(allowed)))]
            token_ids.append(plan.pop(0))
            guide.advance(token_ids[-1])
        use = tool_use(settings, xml)
        parser = ReplyParser(thinking, use.schemas, several=use.several, verbatim=is_formatted(settings))
        return parser.finish(self.tokenizer.decode(token_ids[:-1]))

    @cached_property
    def _spelt(self):
        return {self.tokenizer.vocabulary.token_bytes(token): token for token in range(self.vocab)}
