"""Serving adapters: through Python, the command line and HTTP."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltaloom import LLM, Checkpoint, CheckpointError, ModelError, OptionError, RequestError
from deltaloom.formats.adapter import adapter_ranks, write_adapter
from deltaloom.formats.checkpoint import open_checkpoint
from deltaloom.report.plan import report_plan
from tests.backends.test_adapters import seeded_adapter
from tests.cli.command import deltaloom
from tests.server.running import serving

SMALL = {"context": 512, "slots": 3}
PROMPT = np.random.default_rng(0).integers(700, size=300).tolist()  # Past one block of the cache folder.
SCORED = {"max_tokens": 6, "temperature": 0, "logprobs": 2, "ignore_eos": True}
STORY = "Tell me a story about a fox."


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    source, parent = open_checkpoint("demo"), tmp_path_factory.mktemp("adapters")
    for seed, (name, rank, every) in enumerate([("a", 8, 1), ("b", 3, 2), ("lr=1e-4", 8, 1)]):
        (parent / name).mkdir()
        write_adapter(parent / name, seeded_adapter(source.spec, source.tensors, rank, seed, every, 1.5), source)
    return {path.name: path for path in parent.iterdir()}


@pytest.fixture(scope="module")
def cold(folders):
    """For each adapter, an engine with no other, and with no cache, batch or draft."""
    options = {"context": 512, "slots": 1, "snapshots": 0, "draft": "off"}
    engines = {name: LLM("demo", adapter=folders.get(name), **options) for name in (*folders, "none")}
    yield engines
    for llm in engines.values():
        llm.close()


@pytest.fixture(scope="module")
def both(folders):
    with LLM("demo", adapter=[folders["a"], f"b={folders['b']}"], draft=3, **SMALL) as llm:
        yield llm


def scored(llm, **settings):
    """The exact scores of a few tokens after the prompt, and how much of it was cached."""
    reply = llm.generate(PROMPT, **SCORED, **settings)
    return reply.scores, reply.usage.cached_tokens


def test_requests_that_arrive_together_each_get_their_own_adapter_and_then_its_cache(both, cold):
    names = "a", "b", "none"
    expected = [scored(cold[name])[0] for name in names]
    assert expected[0] != expected[1] != expected[2] != expected[0]
    for cached in 0, len(PROMPT) - 1:
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda name: scored(both, adapter=name), names))
        assert results == [(scores, cached) for scores in expected]


def test_the_cache_folder_goes_by_an_adapters_contents_and_not_by_its_name(folders, cold, tmp_path, caplog):
    def restart(**adapters):
        with LLM("demo", adapter=adapters, cache_dir=tmp_path / "cache", draft="off", **SMALL) as llm:
            return [scored(llm, adapter=name) for name in (*adapters, "none")]

    a, b, new, none = (scored(cold[name])[0] for name in ("a", "b", "lr=1e-4", "none"))
    place, hit = shutil.copytree(folders["a"], tmp_path / "a"), len(PROMPT) - 1
    assert restart(a=place, b=folders["b"]) == [(a, 0), (b, 0), (none, 0)]
    shutil.copytree(folders["lr=1e-4"], place, dirs_exist_ok=True)
    assert restart(b=folders["b"], a=place, renamed=folders["a"]) == [(b, hit), (new, 0), (a, hit), (none, hit)]
    assert restart() == [(none, hit)]
    assert not caplog.records


def test_a_checkpoint_goes_on_only_with_the_adapter_that_made_it(folders, cold, tmp_path):
    cold["b"].checkpoint(PROMPT[:-1]).save(tmp_path / "b")
    saved = Checkpoint.load(tmp_path / "b")
    with LLM("demo", adapter={"a": folders["a"], "other": folders["b"]}, draft="off", **SMALL) as llm:
        assert llm.fork(saved, PROMPT[-1:], adapter="other", **SCORED).scores == scored(cold["b"])[0]
        assert llm.checkpoint(PROMPT[:-1], adapter="other") == saved
        for name in "a", "none":
            with pytest.raises(CheckpointError, match="another adapter"):
                llm.fork(saved, PROMPT[-1:], adapter=name)


def test_the_first_adapter_is_the_default_and_a_folder_gives_its_name(both, cold):
    assert (both.adapters, cold["lr=1e-4"].adapters, cold["none"].adapters) == (("a", "b"), ("lr=1e-4",), ())
    for name in None, "b", "none":
        assert np.array_equal(both.logits(STORY, adapter=name), cold[name or "a"].logits(STORY))
    with pytest.raises(RequestError, match="no adapter is called 'c'; the choices are a, b, none"):
        both.generate(STORY, adapter="c")


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (["one/x", "two/x"], OptionError, "two adapters are called 'x'"),
        ("none=x", OptionError, "cannot be called 'none'"),
        ("=x", OptionError, "cannot be called ''"),
        ("x=", OptionError, "DIR or NAME=DIR"),
        (7, OptionError, "DIR or NAME=DIR"),
        ("x=no-such-folder", ModelError, "no folder 'no-such-folder'"),
    ],
)
def test_a_bad_adapter_option_is_refused_with_its_cause(given, error, message):
    with pytest.raises(error, match=message):
        LLM("demo", adapter=given)


def test_the_memory_figure_has_the_adapters(folders, both):
    options = {"draft": 3, "snapshots": both.snapshots, **SMALL}
    plain, adapted = (report_plan("demo", options | more) for more in ({}, {"adapter": [folders["a"], folders["b"]]}))
    files = sum((folders[name] / "adapter_model.safetensors").stat().st_size for name in "ab")
    assert adapted.fitted.memory.parts["adapters"] == pytest.approx(files / 2, rel=0.1)
    assert plain.fitted.memory.total_bytes + files / 2 < adapted.fitted.memory.total_bytes == both.memory_bytes


def test_a_request_pays_for_its_own_adapter_alone(both, folders):
    source, tokens = open_checkpoint("demo"), list(range(20))
    settings = {"max_tokens": 0, "score_prompt": True}  # So nothing is cached, and every row passes every layer.
    plain = both.generate(tokens, adapter="none", **settings).cost
    for name, rank in ("a", 8), ("b", 4):
        matrices = adapter_ranks(folders[name], source.spec, source.tensors)
        parameters = sum(rank * sum(source.tensors[matrix].shape) for matrix in matrices)
        cost = both.generate(tokens, adapter=name, **settings).cost
        assert cost.matmul_ops - plain.matmul_ops == 2 * len(tokens) * parameters


def answer(llm):
    return llm.chat([{"role": "user", "content": STORY}], think=False, temperature=0, max_tokens=24).text


def test_run_answers_with_its_adapter(folders, cold):
    flags = "--no-think", "--temperature", "0", "--max-tokens", "24", "--json"
    _, stdout, _ = deltaloom("run", "demo", STORY, "--adapter", str(folders["a"]), *flags)
    assert json.loads(stdout)["text"] == answer(cold["a"]) != answer(cold["none"])


def test_over_http_the_model_chooses_the_adapter_in_every_dialect(folders, cold):
    assert len({answer(cold[name]) for name in ("a", "b", "none")}) == 3
    common = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    turn = {"messages": [{"role": "user", "content": STORY}], "max_tokens": 24, **common}
    with serving("--adapter", folders["a"], "--adapter", f"org/b={folders['b']}", "--context", 512) as server:
        assert [card.id for card in server.openai.models.list()] == ["demo", "a", "org/b"]
        assert server.http.get("/v1/models/org/b").json()["parent"] == "demo"
        for model, name in ("a", "a"), ("org/b", "b"), ("anything", "none"), (None, "none"):
            chat, message = (
                server.post(path, model=model, **turn) for path in ("/v1/chat/completions", "/v1/messages")
            )
            response = server.post("/v1/responses", model=model, input=STORY, max_output_tokens=24, **common)
            texts = chat["choices"][0]["message"]["content"], message["content"][0]["text"]
            assert {*texts, response["output"][0]["content"][0]["text"]} == {answer(cold[name])}
            raw = server.post("/v1/completions", model=model, prompt=STORY, max_tokens=8, temperature=0)
            assert raw["choices"][0]["text"] == cold[name].generate(STORY, max_tokens=8, temperature=0).text
            assert {each["model"] for each in (chat, message, response, raw)} == {model or "demo"}
