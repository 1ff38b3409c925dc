"""schemathesis, from the server's own OpenAPI document. `schemathesis run URL/openapi.json` goes on for longer."""

import subprocess
import sys

from deltaloom.server.app import GENERATIONS, QUERIES
from tests.server.running import serving


def test_no_generated_request_gets_a_5xx(tmp_path):
    with serving("--context", 128) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed=1"]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=10", "--no-shrink"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert not server.metric("requests_total", status="500")
        assert all(server.metric("requests_total", path=path) for path in GENERATIONS | QUERIES)
