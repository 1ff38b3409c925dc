"""What is particular to Anthropic's API."""

from starlette.testclient import TestClient

from deltaloom import LLM
from deltaloom.server.app import create_app
from deltaloom.server.dialects.messages import CountBody
from tests.server.talk import CONTEXT, TOOLS, WEATHER, Messages, user, words

GREEDY = {"model": "any", "max_tokens": 40, "extra_body": {"temperature": 0}}


def test_a_billing_header_is_dropped_so_the_system_prompt_is_reused(either_template):
    def ask(number, question):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={number};"}
        system = [header] * bool(number) + [{"type": "text", "text": words("billing", 2000)}]
        return Messages(either_template, system=system).ask(question, max_tokens=1)

    first, second = ask(17, "Hello"), ask(4242, "Count to 7.")
    assert second.cached_tokens >= 2000
    assert ask(None, "Hello") == first


def test_the_stop_sequence_is_named(server, stream):
    body = GREEDY | {"messages": [user("Count to 7.")], "stop_sequences": ["never", ", 4"]}
    if stream:
        with server.anthropic.messages.stream(**body) as events:
            answer = events.get_final_message()
    else:
        answer = server.anthropic.messages.create(**body)
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("1, 2, 3", "stop_sequence", ", 4")


def test_a_last_message_of_the_assistants_is_continued(server):
    messages = [user("Count to 5."), {"role": "assistant", "content": "1, 2,"}]
    assert server.anthropic.messages.create(messages=messages, **GREEDY).content[0].text == " 3, 4, 5."


def test_the_count_is_the_prompt_that_a_message_would_use_however_long(server):
    tools = [{"name": name, "input_schema": takes} for name, takes in TOOLS.items()]
    body = {"model": "any", "system": "Be brief.", "tools": tools, "thinking": {"type": "adaptive"}}
    said = Messages(server, tools=TOOLS, system="Be brief.", think=True).ask(WEATHER, max_tokens=1)
    count = server.anthropic.messages.count_tokens
    assert count(messages=[user(WEATHER)], **body).input_tokens == said.prompt_tokens
    assert count(messages=[user(words(1, CONTEXT))], **body).input_tokens > CONTEXT


def test_a_history_that_ends_in_a_call_can_be_counted(server):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read_file", "input": {}}]}
    count = server.anthropic.messages.count_tokens
    counts = [count(model="any", messages=[user("Hello"), *more]).input_tokens for more in ([], [call])]
    assert counts[0] < counts[1]


def test_a_full_context_is_told_from_max_tokens():
    body = {"messages": [user("Hello")], "ignore_eos": True}
    with LLM("demo", context=32) as llm, TestClient(create_app(llm), "http://localhost") as client:
        answers = [client.post("/v1/messages", json=body | {"max_tokens": most}).json() for most in (0, 2, 99)]
    assert [each["stop_reason"] for each in answers] == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


def read(*turns):
    return CountBody(messages=turns).prompt()


def test_neighbouring_turns_of_the_assistants_are_one():
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "1,"}, {"type": "text", "text": " 2"}]
    apart = [{"role": "assistant", "content": content} for content in (blocks[:1], "1,", blocks[2:])]
    assert read(user("Count."), *apart) == read(user("Count."), {"role": "assistant", "content": blocks})


def test_the_model_is_told_that_a_tool_failed():
    marks = {"is_error": True}, {"status": "failed"}, {"is_error": False}
    messages, _ = read(user([{"type": "tool_result", "tool_use_id": "a", "content": "2", **mark} for mark in marks]))
    assert [message["content"] for message in messages] == ["Error: 2", "Error: 2", "2"]


def test_a_hosted_tool_is_skipped_with_a_warning(server):
    start, tools = len(server.log), [{"type": "web_search_20250305", "name": "web_search"}]
    answer = server.anthropic.messages.create(messages=[user("Hello")], tools=tools, **GREEDY)
    assert answer.content[0].text == "Hello! I am a tiny test model."
    assert server.logged(r"WARNING .* skipped_tools=web_search_20250305\n", start)
