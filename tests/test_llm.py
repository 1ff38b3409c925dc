import gc
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltaloom import LLM, DeltaloomError, OptionError, RequestError
from deltaloom.chat.calls import ToolCall
from tests.fakes import SummingProgram

STORY = [{"role": "user", "content": "Tell me a story about a fox."}]
WEATHER = {"name": "get_weather", "parameters": {"properties": {"days": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "read_file"})]


def user(content):
    return [{"role": "user", "content": content}]


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name == "deltaloom-engine"}


@pytest.mark.parametrize("source", ["safetensors", "demo"])
def test_tiny_hybrid_gives_what_transformers_computes(source, device, tiny_folder, expected_cases):
    exact = (source, device) == ("safetensors", "reference")
    with LLM("demo" if source == "demo" else tiny_folder, device=device, context=128) as llm:

        def check(case):
            prompt, output = case["prompt_ids"], case["output_ids"]
            assert llm.chat_tokens(case["messages"], think=case["think"], tools=case["tools"]) == prompt
            assert llm.detokenize(output) == case["output"]
            logits = llm.logits(prompt + output[:-1])[len(prompt) - 1 :]
            np.testing.assert_allclose(logits.max(1), case["top_logits"], atol=0.01 if exact else 0.25)
            if case["smallest_margin"] > 1:  # The stories hang on near-ties that only float32 throughout reproduces.
                reply = llm.chat(case["messages"], think=case["think"], tools=case["tools"], temperature=0)
                assert reply.token_ids == output

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(check, expected_cases))


def test_a_reply_has_its_reasoning_text_and_usage(tiny_llm):
    reply = tiny_llm.chat(user("Hello"), think=True, temperature=0)
    assert (reply.reasoning, reply.text) == ("A greeting.", "Hello! I am a tiny test model.")
    assert (reply.finish_reason, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("stop", 11, 15)


def test_a_tool_loop_runs_on_the_replys_own_message(tiny_llm):
    messages = user("What is the weather in Paris for 3 days?")
    reply = tiny_llm.chat(messages, tools=TOOLS, temperature=0)
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert reply.tool_calls == [ToolCall("get_weather", {"city": "Paris", "days": 3})]
    messages += [reply.message, {"role": "tool", "content": "sunny"}]
    assert tiny_llm.chat(messages, tools=TOOLS, temperature=0).text == "It will be sunny in Paris."


def test_a_call_cut_by_the_limit_ends_with_length_and_can_be_sent_back(tiny_llm):
    cut = tiny_llm.chat(user("Read map.txt"), tools=TOOLS, temperature=0, max_tokens=12)
    assert (cut.finish_reason, cut.tool_calls) == ("length", [])
    assert tiny_llm.chat([*user("Read map.txt"), cut.message, *user("Hello")], tools=TOOLS, max_tokens=2).token_ids


def test_a_stream_adds_up_to_its_reply_and_splits_no_character(tiny_llm, expected_cases):
    story = expected_cases[6]
    prompt = story["prompt_ids"] + story["output_ids"][:-8]
    pieces = list(tiny_llm.stream(prompt, temperature=0))
    reply = tiny_llm.generate(prompt, temperature=0)
    assert "".join(piece.text for piece in pieces) == pieces[-1].reply.text == reply.text
    assert [token for piece in pieces for token in piece.token_ids] == reply.token_ids
    assert reply.text.endswith("glad. 🎉")


def test_a_stop_string_ends_the_text_before_it_and_the_tokens_at_it(tiny_llm):
    reply = tiny_llm.chat(user("Count to 9."), temperature=0, stop=[", 4", "never"])
    assert (reply.text, reply.finish_reason) == ("1, 2, 3", "stop")
    assert tiny_llm.detokenize(reply.token_ids) == "1, 2, 3, 4"


def test_ignore_eos_runs_to_the_limit(tiny_llm):
    reply = tiny_llm.chat(user("Hello"), temperature=0, ignore_eos=True, max_tokens=14)
    assert (reply.finish_reason, len(reply.token_ids)) == ("length", 14)


def test_threads_get_the_same_seeded_text_as_alone(tiny_llm):
    def tell(seed):
        return tiny_llm.chat(STORY, temperature=1.5, seed=seed, max_tokens=10, presence_penalty=0.5).text

    alone = [tell(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(tell, range(6))) == alone
    assert len(set(alone)) > 1


def test_a_bias_and_a_penalty_reach_the_sampler(tiny_llm):
    biased = {"temperature": 0, "max_tokens": 4, "logit_bias": {40: 300, 41: 200}}
    assert tiny_llm.generate("Hello", **biased).token_ids == [40] * 4
    assert tiny_llm.generate("Hello", **biased, frequency_penalty=150).token_ids[:3] == [40, 41, 40]


def test_sampling_defaults_are_the_models_own(tiny_folder, tmp_path):
    for file in tiny_folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "generation_config.json").write_text('{"temperature": 50, "top_k": 0, "top_p": 1}')
    with LLM(tmp_path, device="reference") as llm:
        assert not llm.chat(user("Hello"), max_tokens=2, seed=0).text.startswith("Hello")
        assert llm.chat(user("Hello"), max_tokens=2, temperature=0).text.startswith("Hello")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([1] * 600), "600 tokens .* context of 512"),
        (lambda llm: llm.logits([10**30]), "out of range"),
        (lambda llm: llm.generate([1.5]), "integers"),
        (lambda llm: llm.generate(None), "integers"),
        (lambda llm: llm.detokenize([-1]), "out of range"),
        (lambda llm: llm.stream(""), "empty"),
        (lambda llm: llm.stream("Hi", top_p=2), "top_p"),
        (lambda llm: llm.stream("Hi", think=True), "need messages"),
    ],
)
def test_a_mistake_raises_at_the_call(tiny_llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(tiny_llm)


def test_a_template_file_replaces_the_models(tmp_path):
    with pytest.raises(OptionError, match="cannot read the chat template"):
        LLM("demo", chat_template=tmp_path / "plain.jinja")
    (tmp_path / "plain.jinja").write_text("Q: {{ messages[0].content }}")
    with LLM("demo", device="reference", chat_template=tmp_path / "plain.jinja") as llm:
        assert llm.detokenize(llm.chat_tokens(user("Hi"))) == "Q: Hi"


def test_blanks_after_a_template_files_last_block_are_not_part_of_the_prompt(tmp_path):
    (tmp_path / "saved.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}  \n\n\n")
    with LLM("demo", device="reference", chat_template=tmp_path / "saved.jinja") as llm:
        assert llm.detokenize(llm.chat_tokens(user("Hi"))) == "Hi"


def test_a_dropped_stream_frees_its_slot():
    with LLM("demo", device="reference", slots=1) as llm:
        next(llm.stream("Once", ignore_eos=True, max_tokens=3000))
        assert llm.generate("Once", max_tokens=1).timings.queue_seconds < 3


@pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
def test_an_interrupt_at_any_moment_cancels_the_call_and_harms_nothing(monkeypatch):
    monkeypatch.setattr("deltaloom.llm.load_program", lambda _, plan, *rest: SummingProgram(plan))
    rng, handler = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    with LLM("demo", slots=1, draft="off") as llm:
        expected = llm.generate([1, 2], max_tokens=5, ignore_eos=True).token_ids
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-4))
                llm.generate([1, 2], ignore_eos=True)
            assert llm.generate([1, 2], max_tokens=5, ignore_eos=True).token_ids == expected
    signal.signal(signal.SIGALRM, handler)


def test_closing_ends_a_stream_with_an_error(device):
    with LLM("demo", device=device) as llm:
        next(stream := llm.stream("Once", ignore_eos=True))
    with pytest.raises(DeltaloomError, match="closed"):
        list(stream)


def test_a_dropped_model_stops_its_thread(device):
    before = engine_threads()
    llm = LLM("demo", device=device)
    llm.generate("Once", max_tokens=1)
    assert len(engine_threads() - before) == 1
    del llm
    gc.collect()
    assert engine_threads() == before


def test_an_idle_model_uses_no_cpu(tiny_llm):
    tiny_llm.generate("Once", max_tokens=2)
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.02


def test_the_interpreter_exits_cleanly_with_a_request_in_flight(device):
    script = f"import deltaloom; s = deltaloom.LLM('demo', device={device!r}).stream('Once', ignore_eos=True); next(s)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_prompt_can_be_refused_before_any_weight_is_read():
    tasks = []
    with pytest.raises(RequestError, match="longer than the context of 64"):
        LLM(
            "demo",
            context=64,
            progress=lambda *a: tasks.append(a),
            before_weights=lambda llm: llm.check_prompt([1] * 65),
        )
    assert not tasks


def test_bytes_and_too_many_stop_strings_are_refused(tiny_llm):
    with pytest.raises(RequestError, match="not bytes"):
        tiny_llm.generate(b"Hello")
    with pytest.raises(RequestError, match="limit is 256"):
        tiny_llm.generate("Hello", stop=list(map(str, range(257))))
