import pytest

from deltaloom.formats.gguf import tokenizer as gguf_tokenizer
from deltaloom.formats.gguf.file import read_gguf
from tests.chat.steering import Steering
from tests.formats.files import SHARED


@pytest.fixture(scope="session")
def tiny(tiny_checkpoint, tiny_tokenizer):
    return Steering(tiny_tokenizer, tiny_checkpoint.spec.vocab)


@pytest.fixture(scope="session", params=["tiny", "qwen"])
def steering(request, tiny):
    """The second is an older Qwen vocabulary, which has no tokens for the tags, and so must spell them out."""
    if request.param == "tiny":
        return tiny
    if not (path := SHARED / "vocab" / "ggml-vocab-qwen35.gguf").exists():
        pytest.skip("Qwen's vocabulary is not in the repository")
    return Steering(gguf_tokenizer.load_tokenizer(read_gguf(path).metadata), 151_936)
