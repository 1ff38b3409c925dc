import pytest

from deltaloom import LLM
from tests.server.running import serving
from tests.server.talk import CONTEXT, DIALECTS, TEMPLATES


@pytest.fixture(scope="package")
def server():
    with serving("--context", CONTEXT, "--slots", 4, "--draft", 3, "--keep-alive", 0.02) as server:
        yield server


@pytest.fixture(scope="package")
def scripted():
    flags = "--context", CONTEXT, "--keep-alive", 0.02, "--draft", "off"
    with serving(*flags, module="tests.server.scripted") as server:
        yield server


@pytest.fixture(scope="package")
def qwen():
    """With Qwen3.8's template."""
    if not TEMPLATES.exists():
        pytest.skip("Qwen's templates are not part of the repository")
    with serving("--context", CONTEXT, "--chat-template", TEMPLATES / "qwen3_8.jinja") as server:
        yield server


@pytest.fixture(params=["server", "qwen"])
def either_template(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def cold():
    """The same model, with no cache, batch or draft."""
    with LLM("demo", context=CONTEXT, slots=1, snapshots=0, draft="off") as llm:
        yield llm


@pytest.fixture(params=DIALECTS, ids=lambda dialect: dialect.__name__)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
