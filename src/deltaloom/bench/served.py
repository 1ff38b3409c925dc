"""Our own server, as a process that answers what the peer's does."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from deltaloom.bench.client import GREEDY, HOST, JSON_HEADERS, Completion, Server, free_port
from deltaloom.bench.launch import DELTALOOM, as_flags
from deltaloom.bench.processes import spawn
from deltaloom.options import EngineOptions


class OurServer(Server):
    def complete(self, prompt: list[int], new_tokens: int, **sampling: float) -> Completion:
        """Streamed, which costs the server most, and each event is read as a client would."""
        body = {"prompt": prompt, "max_tokens": new_tokens, "stream": True, **GREEDY}
        try:
            with closing(HTTPConnection(HOST, self.port)) as connection:
                data = json.dumps(body | sampling | {"stream_options": {"include_usage": True}})
                connection.request("POST", "/v1/completions", data, JSON_HEADERS)
                *_, last = (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))
            usage, details = last["usage"], last["usage"]["completion_tokens_details"]
        except (OSError, HTTPException, ValueError, KeyError) as error:
            raise self.child.failure(f"gave no whole stream: {error!r}") from None
        return Completion(usage["completion_tokens"], details["drafted_tokens"], details["accepted_tokens"])

    def metric(self, name: str) -> float:
        return float(re.findall(rf"^deltaloom_{name} (\S+)", self.get("/metrics"), re.M)[0])


@contextmanager
def serve(model: Path | str, options: EngineOptions) -> Iterator[OurServer]:
    port = free_port()
    command = [*DELTALOOM, "serve", *as_flags(options), f"--port={port}", "--", model]
    keyless = {name: value for name, value in os.environ.items() if name != "DELTALOOM_API_KEY"}
    with spawn("deltaloom serve", command, piped=False, environment=keyless) as child:
        server = OurServer(child, port)
        server.wait_until_ready()
        yield server
