"""Fixtures that several packages' tests share."""

import json
import signal
from array import array
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import pytest

from deltaloom import LLM
from deltaloom.engine import sizing
from deltaloom.engine.job import Job
from deltaloom.formats.checkpoint import ModelFiles, open_checkpoint
from deltaloom.formats.tokenizer import Tokenizer

TINY = Path(__file__).parent / "data" / "tiny-hybrid"


def pytest_configure() -> None:
    """A job in a shell's background ignores Ctrl-C, and so would the processes that tests send it to."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def auto_is_the_cpu() -> Iterator[None]:
    """Also on a machine that has a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "has_real_gpu", lambda: False)
        yield


@pytest.fixture(scope="session")
def tiny_folder() -> Path:
    return TINY


@pytest.fixture(scope="session")
def tiny_checkpoint() -> ModelFiles:
    return open_checkpoint(TINY)


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_checkpoint: ModelFiles) -> Tokenizer:
    return tiny_checkpoint.load_tokenizer()


@pytest.fixture(scope="session")
def expected_cases() -> list[dict[str, Any]]:
    """What transformers computes for tiny-hybrid, in float32."""
    return json.loads((TINY / "expected.json").read_text("utf-8"))


@pytest.fixture
def same_logits(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Fails the test unless the same tokens always led to the same logits, bit for bit, in whatever engine."""
    seen: dict[bytes, list[bytes]] = defaultdict(list)
    generate = Job._generate

    def watch(job, outputs):
        for row, logits in enumerate(outputs.logits):
            tokens = job.lane.tokens + array("i", job.sampler.drafts[:row])
            seen[sha256(tokens).digest()].append(sha256(logits.tobytes()).digest())
        return generate(job, outputs)

    monkeypatch.setattr(Job, "_generate", watch)
    yield
    assert any(len(digests) > 1 for digests in seen.values()), "nothing was computed twice"
    assert all(len(set(digests)) == 1 for digests in seen.values())


@pytest.fixture(scope="session", params=["reference", "cpu", "vulkan"])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="session")
def tiny_llm(device: str) -> Iterator[LLM]:
    with LLM(TINY, device=device, context=512, slots=4) as llm:
        yield llm
