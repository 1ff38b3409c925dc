"""The real command, whose model says what `chat_template_kwargs.script` tells it to, and fails where that ends."""

import numpy as np

from deltaloom import LLM
from deltaloom.cli.main import main


class Script:
    def __init__(self, tokens, vocab):
        self.tokens, self.vocab, self.said = tokens, vocab, 0

    def mask(self):
        allowed = np.arange(-(-self.vocab // 32) * 32) == self.tokens[self.said]
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        self.said += 1

    def rollback(self, count):
        self.said -= count


def prepare(llm, prompt, real=LLM.prepare, **settings):
    call = real(llm, prompt, **settings)
    if script := (settings.get("template_kwargs") or {}).get("script"):
        call._request.guide = Script(llm.tokenize(script), llm.vocab)
    return call


if __name__ == "__main__":
    LLM.prepare = prepare
    main()
