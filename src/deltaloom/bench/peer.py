"""llama.cpp, through its own programs."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from deltaloom.bench.client import HOST, NO_THINKING, Server, free_port
from deltaloom.bench.launch import Launch, Question
from deltaloom.bench.processes import spawn
from deltaloom.errors import OptionError
from deltaloom.options import Kv


class Peer:
    """The programs in `folder`, on the CPU alone, with flash attention on and KV like ours, else at their defaults."""

    def __init__(self, folder: Path, model: Path, threads: int, kv: Kv = "f16", sidecar: Path | None = None) -> None:
        _find(folder, "llama-bench")  # Most workloads need it, so its lack is told before any of them starts.
        self._folder, self._server = folder, _find(folder, "llama-server")
        self._flags = ["-m", model, "-t", threads, "-fa", "on", "-dev", "none"]
        self._mtp_flags = ["--spec-type", "draft-mtp", *(["--spec-draft-model", sidecar] if sidecar else [])]
        if kv == "q8":
            self._flags += ["-ctk", "q8_0", "-ctv", "q8_0"]
        with spawn("llama-server", [self._server, "--version"], piped=False) as child:
            if child.process.wait():
                raise child.failure("does not run")
            facts = [line for line in child.log_lines() if line.startswith(("version", "built"))]
        self.build = ", ".join(line.removeprefix("version: ") for line in facts)

    def rates(self, prompt: int, answer: int, repeats: int = 1) -> list[float]:
        """Median tokens a second in a prompt, and in an answer from an empty context. A length of 0 is left out.

        Each test has a new context, so only llama-bench's own warm-up, of the whole prompt, touches its memory first.
        """
        tests = ["-p", prompt, "-n", answer, "-r", repeats, "-o", "json"]
        return self._rates("llama-bench", tests, lambda report: [median(test["samples_ts"]) for test in report])

    def rates_in_one_pass(self, prompt: int, answer: int) -> list[float]:
        """Tokens a second in a prompt, and in the answer after it. llama-bench would compute the prompt for each."""
        tests = ["-c", prompt + answer, "-npp", prompt, "-ntg", answer, "-npl", 1, "--output-format", "jsonl"]
        return self._rates("llama-batched-bench", tests, lambda report: [report["speed_pp"], report["speed_tg"]])

    @contextmanager
    def serve(self, context: int, slots: int | None = None, draft_depth: int = 0) -> Iterator[Server]:
        """With a `draft_depth`, the MTP head drafts up to that many tokens a step."""
        port, sizes = free_port(), ["-c", context, *(["-np", slots] if slots else [])]
        drafts = [*self._mtp_flags, "--spec-draft-n-max", draft_depth] if draft_depth else []
        command = [self._server, *self._flags, *sizes, *drafts, "--host", HOST, "--port", port]
        with spawn("llama-server", command, piped=False) as child:
            server = Server(child, port)
            server.wait_until_ready()
            yield server

    def run_command(self, context: int, question: Question, new_tokens: int) -> list[object]:
        """The peer of `deltaloom run`. llama-cli would do the same, after starting a server within itself."""
        turns = ["--jinja", "--single-turn"] if question.chat else ["--no-conversation"]
        answer = ["-c", context, "-n", new_tokens, "--temp", 0, "--ignore-eos", "-p", question.text]
        return [_find(self._folder, "llama-completion"), *self._flags, *turns, *answer]

    def launch(self, context: int, question: Question) -> Launch:
        body: dict[str, Any] = {"max_tokens": 1, "temperature": 0}
        if question.chat:
            body["messages"] = [{"role": "user", "content": question.text}]
            body |= NO_THINKING
        else:
            body["prompt"] = question.text
        start = perf_counter()
        with self.serve(context, slots=1) as server:
            answer = server.post("/v1/chat/completions" if question.chat else "/v1/completions", body)
            return Launch(perf_counter() - start, server.child.peak_memory(), answer["usage"]["prompt_tokens"])

    def _rates(self, program: str, tests: list[object], read: Callable[[Any], list[float]]) -> list[float]:
        """`read` finds them in the JSON that the program prints."""
        with spawn(program, [_find(self._folder, program), *self._flags, *tests]) as child:
            printed = child.finish()
            with suppress(ValueError, LookupError, TypeError):
                if min(rates := read(json.loads(printed))) > 0:
                    return rates
            raise child.failure("printed no speed")


def _find(folder: Path, name: str) -> str:
    if not (program := shutil.which(name, path=folder.absolute())):
        raise OptionError(f"there is no program {name} in {folder}; give --against the bin folder of a llama.cpp build")
    return program
