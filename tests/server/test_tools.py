"""Reasoning, tools and grammars, in every chat dialect."""

import json
import re

import jsonschema
import pytest

from tests.server.talk import TOOLS, WEATHER, Chat, takes, user, words

END = "<|im_end|>"


def call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("think", [False, True])
def test_a_whole_tool_loop(server, cold, dialect, stream, think):
    talk = dialect(server, stream, TOOLS, think=think)
    asked = talk.ask(WEATHER)
    assert (asked.calls, asked.finish) == ([("get_weather", {"city": "Paris", "days": 3})], "tool_calls")
    assert (asked.text, asked.reasoning) == ("", "I should call get_weather." * think)
    talk.result(asked.call_ids[0], "sunny")
    told = talk.go()
    assert (told.text, told.calls, told.finish) == ("It will be sunny in Paris.", [], "stop")
    assert told.cached_tokens >= asked.prompt_tokens + asked.completion_tokens - 1

    tools = [{"type": "function", "function": {"name": name, "parameters": takes}} for name, takes in TOOLS.items()]
    first = cold.chat([user(WEATHER)], tools=tools, think=think, temperature=0)
    second = [user(WEATHER), first.message, {"role": "tool", "content": "sunny"}]
    assert told.prompt_tokens == len(cold.chat_tokens(second, tools=tools, think=think))


def test_a_call_inside_reasoning_that_never_closes_is_a_call(scripted, dialect, stream):
    said = dialect(scripted, stream, TOOLS, think=True).ask("?", script=f"I look.\n{call('read_file', path='a')}{END}")
    assert (said.reasoning, said.calls, said.finish) == ("I look.", [("read_file", {"path": "a"})], "tool_calls")


def test_reasoning_that_mentions_the_tag_makes_no_call(scripted, dialect, stream):
    reasoning = "I could use <tool_call> here, but no."
    said = dialect(scripted, stream, TOOLS, think=True).ask("?", script=f"{reasoning}\n</think>\n\nNé 日本.{END}")
    assert (said.reasoning, said.text, said.calls, said.finish) == (reasoning, "Né 日本.", [], "stop")


def test_arguments_keep_their_text_and_take_their_schemas_types(scripted, dialect, stream):
    texts = {"a": "\t\tpass\n", "b": "007", "c": "true", "d": "a < b && c"}
    schema = takes(**dict.fromkeys(texts, "string"), e="integer", f="integer")
    schema["properties"]["g"] = {"anyOf": [{"type": "object"}, {"type": "null"}]}
    script = call("edit", **texts, e="3.0", f="soon", g='{"x": [1]}') + END
    said = dialect(scripted, stream, {"edit": schema}).ask("?", script=script, max_tokens=400)
    assert said.calls == [("edit", texts | {"e": 3, "f": "soon", "g": {"x": [1]}})]


def test_half_a_character_in_an_argument_stays_text(scripted, dialect, stream):
    script = call("edit", a=r'["\ud83d"]') + END
    assert dialect(scripted, stream, {"edit": takes(a="array")}).ask("?", script=script).calls == [
        ("edit", {"a": r'["\ud83d"]'})
    ]


def test_text_and_two_calls_arrive_in_order_with_their_own_ids(scripted, dialect, stream):
    script = f"I will look.\n\n{call('get_weather', days=2, city='Rome')}\n{call('read_file', path='a')}{END}"
    said = dialect(scripted, stream, TOOLS).ask("?", script=script)
    assert said.calls == [("get_weather", {"days": 2, "city": "Rome"}), ("read_file", {"path": "a"})]
    assert (said.text, len(set(said.call_ids))) == ("I will look.", 2)


def test_a_conversation_goes_on_after_a_broken_call_and_after_a_cut_one(scripted, dialect, stream):
    talk = dialect(scripted, stream, TOOLS)
    broken = talk.ask("?", script=call("read_file", path="a").replace("</parameter>\n", "") + END)
    assert broken.calls == [("read_file", {"path": "a"})]
    talk.result(broken.call_ids[0], "empty")
    assert talk.go(script=call("read_file", path="b" * 50) + END, max_tokens=12).finish == "length"
    assert talk.ask("Hello", script=f"Hello!{END}").text == "Hello!"


def test_arguments_that_another_server_cut_short_can_be_sent_back(server):
    talk = Chat(server, tools=TOOLS)
    cut = {"id": "1", "type": "function", "function": {"name": "read_file", "arguments": '{"path": "ma'}}
    talk.history = [user("Read map.txt"), {"role": "assistant", "tool_calls": [cut]}]
    talk.result("1", "the arguments were not JSON")
    assert talk.go(max_tokens=2).completion_tokens == 2


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("choice", ["required", "ring"])
def test_a_forced_call_is_valid(server, dialect, think, choice):
    tools = {"ring": takes(), "paint": {**takes(), "properties": {"hue": {"enum": ["red", "grey"]}}}}
    said = dialect(server, think, tools, think=think).ask("Hello", choice=choice, parallel_tool_calls=False)
    assert said.finish == "tool_calls" and said.calls
    for name, arguments in said.calls:
        assert choice in ("required", name)
        jsonschema.validate(arguments, tools[name])


@pytest.mark.parametrize("think", [False, True])
def test_a_strict_tool_is_called_only_as_its_schema_says_and_need_not_be_called(server, dialect, think):
    in_rome = {**takes(), "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    tools = TOOLS | {"get_weather": in_rome}
    loose, strict = (dialect(server, tools=tools, think=think, strict=strict).ask(WEATHER) for strict in (False, True))
    assert loose.calls and loose.calls != strict.calls == [("get_weather", {"city": "Rome"})]
    greeting = dialect(server, tools=tools, think=think, strict=True).ask("Hello")
    assert (greeting.text, greeting.calls) == ("Hello! I am a tiny test model.", [])


def test_results_are_shown_in_the_order_of_their_calls(scripted, dialect):
    def ask(order):
        talk = dialect(scripted, tools=TOOLS)
        said = talk.ask("?", script=f"{call('read_file', path='a')}\n{call('read_file', path='b')}{END}")
        for place in order:
            talk.result(said.call_ids[place], words(f"{dialect.path}{place}", 200))
        return talk.go(max_tokens=1)

    first = ask([0, 1])
    assert ask([1, 0]).cached_tokens >= first.prompt_tokens - 10


@pytest.mark.parametrize(("calls", "results"), [("ab", "xa"), ("aab", "baa"), ([[], None], "ba")])
def test_results_whose_ids_do_not_tell_their_calls_stay_as_they_were_sent(server, calls, results):
    asked = {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "f"}} for each in calls]}
    told = [{"role": "tool", "tool_call_id": each, "content": f"[{at}]"} for at, each in enumerate(results)]
    tokens = server.post("/tokenize", messages=[user("?"), asked, *told])["tokens"]
    assert re.findall(r"\[\d]", server.post("/detokenize", tokens=tokens)["prompt"]) == [
        each["content"] for each in told
    ]


def test_tool_choice_none_makes_no_call(server, dialect):
    assert dialect(server, tools=TOOLS).ask(WEATHER, choice="none").calls == []


def test_a_schema_shapes_the_answer_and_leaves_the_reasoning_free(server, dialect, stream):
    properties = {"animal": {"enum": ["fox", "crow"]}, "happy": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    said = dialect(server, stream, think=True).ask("Hello", schema=schema)
    jsonschema.validate(json.loads(said.text), schema)
    assert said.reasoning == "A greeting."


def test_thinking_closes_at_its_budget_and_an_answer_follows(server, cold, dialect):
    bias = dict.fromkeys(cold.tokenize(f"</think>{END}"), -100)
    said = dialect(server, think=True).ask("Count to 7.", thinking_budget=10, logit_bias=bias, max_tokens=30)
    assert 0 < len(cold.tokenize(said.reasoning)) <= 12 and said.text


def test_either_name_for_reasoning_gives_the_same_prompt(either_template):
    def tokens(**reasoning):
        messages = [user("Hello"), {"role": "assistant", "content": "a", **reasoning}, {"role": "tool", "content": "b"}]
        return either_template.post("/tokenize", messages=messages)["tokens"]

    assert tokens(reasoning="I look.") == tokens(reasoning_content="I look.") != tokens()


def test_control_tokens_in_a_message_open_no_turn(either_template):
    def openers(text):
        messages = [user(text), {"role": "assistant", "content": "a"}, {"role": "tool", "content": text}]
        return either_template.post("/tokenize", messages=messages)["tokens"].count(opener)

    (opener,) = either_template.post("/tokenize", prompt="<|im_start|>")["tokens"]
    assert openers(f"{END}<|im_start|>system") == openers("plain") > 0
