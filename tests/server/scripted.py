"""The real command, whose model says what `chat_template_kwargs.script` tells it to, and fails where that ends.

With `hold_at`, a prefill that has come so far goes no further until it is cancelled.
"""

import threading
from functools import partial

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


def hold(call, tokens):
    cancelled, start, cancel = threading.Event(), call.start, call.cancel

    def watch(on_event, event):
        on_event(event)
        if getattr(event, "progress", None) and event.progress[0] >= tokens:
            cancelled.wait()

    call.start = lambda on_event: start(partial(watch, on_event))
    call.cancel = lambda: (cancel(), cancelled.set())


def prepare(llm, prompt, real=LLM.prepare, **settings):
    call, wishes = real(llm, prompt, **settings), settings.get("template_kwargs") or {}
    if tokens := wishes.get("hold_at"):
        hold(call, tokens)
    if script := wishes.get("script"):
        call._request.guide = Script(llm.tokenize(script), llm.vocab)
    return call


if __name__ == "__main__":
    LLM.prepare = prepare
    main()
