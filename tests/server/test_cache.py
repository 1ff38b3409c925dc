"""Over HTTP too, a conversation pays only for new tokens, and gets what an engine with no cache would give."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltaloom.backends.cpu.tiling import SEGMENT
from deltaloom.plan.inputs import PAGE_TOKENS
from tests.server.running import serving
from tests.server.talk import CONTEXT, TOOLS, Chat, user, words

SAMPLED = {"max_tokens": 8, "temperature": 0.9, "seed": 3}
GENERATION_PROMPT = 32  # No template's is longer, even in this model's small tokens.


@pytest.fixture
def system(request):
    """A prompt that no other test has cached."""
    return words(request.node.name, 2000)


@pytest.fixture
def ask(cold):
    """Chats, holds the answer to that of the cold engine, and gives the new history and the usage."""

    def ask(server, messages, **settings):
        settings = SAMPLED | settings
        answer = server.post("/v1/chat/completions", messages=messages, reasoning_effort="none", **settings)
        message, usage = answer["choices"][0]["message"], answer["usage"]
        assert message == cold.chat(messages, think=False, **settings).message | {"refusal": None}
        return [*messages, message], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    return ask


@pytest.mark.parametrize("think", [False, True])
def test_a_second_turn_reuses_the_first(either_template, dialect, system, think):
    talk = dialect(either_template, think, system=system[:5000], think=think)
    first = talk.ask("Hello", max_tokens=20)
    assert talk.ask("Count to 7.", max_tokens=1).cached_tokens >= first.prompt_tokens - GENERATION_PROMPT


def test_a_tool_loop_computes_only_new_tokens_and_the_next_question_reuses_the_last(scripted, dialect, system):
    talk = dialect(scripted, True, TOOLS, system, think=True)
    call = "<tool_call>\n<function=read_file>\n<parameter=path>\nmap.txt\n</parameter>\n</function>\n</tool_call>"
    first = before = talk.ask("Read map.txt", script=f"I look.\n</think>\n\n{call}<|im_end|>")
    for number, ending in enumerate([call, call, "Done."]):
        talk.result(before.call_ids[0], words(number, 40))
        said = talk.go(script=f"I look.\n</think>\n\n{ending}<|im_end|>")
        assert said.cached_tokens >= before.prompt_tokens + before.completion_tokens - 1
        before = said
    assert talk.ask("Hello", max_tokens=1).cached_tokens >= first.prompt_tokens - GENERATION_PROMPT


def test_a_repeat_and_a_new_last_line_recompute_little(server, ask, system):
    def at(time):
        return [{"role": "system", "content": system}, user(f"{words(1, 300)}\nTime: {time}")]

    _, length, _ = ask(server, at("12:01"))
    assert ask(server, at("12:01"))[2] >= length - 64
    assert ask(server, at("12:02"))[2] >= length - 64 - 10  # The last ten are not shared.


def test_an_edit_in_a_long_conversation_recomputes_little_and_the_first_branch_still_hits(ask):
    with serving("--context", CONTEXT, "--slots", 1, "--snapshots", 8) as server:
        talk, lengths = Chat(server), []
        for turn in range(40):
            lengths.append(talk.ask(words(turn, 30), max_tokens=4).prompt_tokens)
        history = [each if isinstance(each, dict) else each.to_dict() for each in talk.history]
        assert ask(server, [*history[:28], user("Hello")])[2] >= 0.75 * lengths[13]
        assert ask(server, [*history, user("Hello")])[2] >= lengths[39] - GENERATION_PROMPT


def test_a_restart_reuses_the_cache_folder_and_skips_a_damaged_file(ask, system, tmp_path):
    def cached_in_a_new_server(question):
        with serving("--context", 4096, "--cache-dir", tmp_path) as server:
            cached = ask(server, [{"role": "system", "content": system}, user(question)])[2]
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait() == 0
            return cached, server.log

    assert cached_in_a_new_server("Hello")[0] == 0
    assert cached_in_a_new_server("Count to 7.")[0] >= 2000
    for path in tmp_path.rglob("*.ckpt"):
        path.write_bytes(path.read_bytes()[:-100])
    cached, log = cached_in_a_new_server("Count to 5.")
    assert cached == 0 and "skipping it" in log


def test_prompts_in_turn_together_and_beside_a_cancelled_one_keep_to_themselves(server, ask):
    prompts = [[user(f"Repeat: {words(number, 4)}")] for number in range(6)]
    endless = {"prompt": "Once", "max_tokens": 10_000, "ignore_eos": True, "stream": True}
    for messages in prompts:
        ask(server, messages)
    with ThreadPoolExecutor(6) as pool:
        with server.http.stream("POST", "/v1/completions", json=endless) as leaver:
            answers = pool.map(lambda messages: ask(server, messages, max_tokens=100, ignore_eos=True), prompts)
            next(leaver.iter_bytes())
        assert len({history[-1]["content"] for history, _, _ in answers}) == 6


@pytest.mark.parametrize("block", [PAGE_TOKENS, SEGMENT])
@pytest.mark.parametrize("which", ["server", "scripted"], ids=["drafting", "plain"])
def test_prompts_that_end_around_a_block_edge_equal_cold(request, cold, block, which):
    server = request.getfixturevalue(which)
    for length in range(2 * block - 1, 2 * block + 3):
        tokens = cold.tokenize(words(length, length + 50))
        for prompt in (tokens[: length + more] for more in (0, 0, 1, 50)):
            answer = server.post("/v1/completions", prompt=prompt, **SAMPLED)
            assert answer["choices"][0]["text"] == cold.generate(prompt, **SAMPLED).text


def test_a_prefill_stops_when_its_client_leaves_and_the_retry_reuses_it(scripted, ask, system):
    start, messages = len(scripted.log), [user(system)]
    body = {"messages": messages, "reasoning_effort": "none", "chat_template_kwargs": {"hold_at": 1000}, "stream": True}
    with scripted.http.stream("POST", "/v1/chat/completions", json=body) as response:
        found = (re.fullmatch(r": prefill (\d+)/\d+", line) for line in response.iter_lines())
        done = next(int(each[1]) for each in found if each and int(each[1]) >= 1000)
    scripted.logged(r" 499 .* completion=0 .*finish=cancelled", start)
    _, length, cached = ask(scripted, messages)
    assert cached == done < length - 500


@pytest.mark.parametrize("place", ["after a turn", "after a result", "last"])
def test_a_late_system_message_keeps_the_prefix(either_template, dialect, system, place):
    talk = dialect(either_template, tools=TOOLS, system=system[:2000])
    first = talk.ask("Hello", max_tokens=4)
    if place == "after a result":
        talk.result("1", "sunny")
    talk.history += [user("Count to 7.")] * (place == "last")
    talk.history.append({"role": "system" if dialect.path == "/v1/messages" else "developer", "content": words(1, 99)})
    talk.history += [user("Count to 7.")] * (place == "after a turn")
    second = talk.go(max_tokens=1)
    assert second.prompt_tokens > first.prompt_tokens + 99
    assert second.cached_tokens >= first.prompt_tokens - GENERATION_PROMPT


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_is_where_it_was_sent(either_template, role):
    roles = ["user", "assistant", role, "user", "assistant", "tool", role, "user", role]
    messages = [{"role": each, "content": f"[{place}]"} for place, each in enumerate(roles)]
    tokens = either_template.post("/tokenize", messages=messages)["tokens"]
    assert re.findall(r"\[(\d)]", either_template.post("/detokenize", tokens=tokens)["prompt"]) == list("012345678")
