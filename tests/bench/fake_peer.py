"""A folder of programs that answer as llama.cpp's do, and log how they were called."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

OPENING = """
import json, os, sys, time
with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as calls:
    print(json.dumps([os.getpid(), " ".join(sys.argv[1:])]), file=calls)
if "--version" in sys.argv:
    print("version: 1 (fake)", file=sys.stderr)
    sys.exit()
"""
BENCH = """
tests = zip((sys.argv[sys.argv.index(flag) + 1] for flag in ("-p", "-n")), ([1, 50, 51], [20]))
print(json.dumps([{"samples_ts": rates} for length, rates in tests if int(length)]))
"""
BATCHED_BENCH = 'print(json.dumps({"speed_pp": 40, "speed_tg": 10}))'
SERVER = """
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

TCPServer.request_queue_size = 16

class Handler(BaseHTTPRequestHandler):
    health = [503, 503, 200]

    def do_GET(self):
        self.send_response(self.health.pop(0))
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(os.path.join(os.path.dirname(sys.argv[0]), "requests"), "a") as requests:
            print(json.dumps(body), file=requests)
        message = {"role": "assistant", "content": f"the peer's reply to {len(body.get('messages', []))} messages"}
        answer = {"usage": {"prompt_tokens": 7}, "timings": {"prompt_n": 5}, "choices": [{"message": message}]}
        if "--spec-draft-n-max" in sys.argv:
            depth = int(sys.argv[sys.argv.index("--spec-draft-n-max") + 1])
            answer["timings"] |= {"draft_n": 10, "draft_n_accepted": 3 - depth}
        self.send_response(503 if self.health else 200)
        self.end_headers()
        self.wfile.write(json.dumps({**answer, "tokens_predicted": body.get("n_predict")}).encode())

TCPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@dataclass(frozen=True)
class FakePeer:
    folder: Path

    def calls(self) -> list[str]:
        return [arguments for _, arguments in self._log()]

    def requests(self) -> list[dict]:
        return [json.loads(line) for line in (self.folder / "requests").read_text().splitlines()]

    def survivors(self) -> list[int]:
        return [pid for pid, _ in self._log() if psutil.pid_exists(pid)]

    def _log(self) -> list[tuple[int, str]]:
        path = self.folder / "calls"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def fake_peer(folder: Path, bench: str = BENCH, server: str = SERVER) -> FakePeer:
    for name, body in {"bench": bench, "batched-bench": BATCHED_BENCH, "server": server, "completion": ""}.items():
        (program := folder / f"llama-{name}").write_text(f"#!{sys.executable} -S\n{OPENING}\n{body}\n")
        program.chmod(0o755)
    return FakePeer(folder)
