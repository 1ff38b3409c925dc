"""A real `deltaloom serve` process, and clients for it."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300  # Seconds. The first start compiles the kernels.


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text("utf-8")

    @cached_property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def port(self):
        return int(self.logged(r"Serving .* at http://\S+:(\d+)", patience=PATIENCE)[1])

    @cached_property
    def http(self):
        return httpx2.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    # Strict clients fail on any answer that does not fit their types.
    @cached_property
    def openai(self):
        options = {"http_client": self.http, "max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", **options)

    @cached_property
    def anthropic(self):
        options = {"http_client": self.http, "max_retries": 0, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key="none", **options)

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"deltaloom_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def logged(self, pattern, start=0, patience=30):
        return self.until(lambda: re.search(pattern, self.log[start:]), patience)

    def until(self, look, patience=30):
        deadline = time.monotonic() + patience
        while not (found := look()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-2000:]
            time.sleep(0.01)
        return found


@contextmanager
def serving(*flags, model="demo", module="deltaloom", env=None):
    with TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        command = [sys.executable, "-m", module, "serve", model, "--port", "0", *flags]
        root = Path(__file__).parents[2]
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env, cwd=root) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()
