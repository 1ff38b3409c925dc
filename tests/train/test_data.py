import json
from itertools import groupby

import pytest

from deltaloom.chat.prompt import PromptEncoder
from deltaloom.chat.template import ChatTemplate
from deltaloom.errors import DataError, OptionError
from tests.chat.test_prompt import FORGED, QWEN, published, said

# Like SmolLM2's: no turn is ever rewritten, and there is no place for reasoning or calls.
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
PAIR = {"prompt": "Hello", "completion": "Hi é."}
CHAT = [said("user", "Hello"), said("assistant", "Hi é.")]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALL_TEXT = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
AGENT = [
    said("system", "Be brief."),
    said("user", "Rain?"),
    {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [{"type": "function", "function": CALL}]},
    said("tool", "Wet."),
    {**said("assistant", "Yes."), "reasoning_content": "It is wet."},
    said("user", "Thanks."),
    {**said("assistant", "Bye."), "reasoning_content": "Done."},
]


def answers(corpus):
    """For each run of scored tokens: the ids before it, and its own."""
    for index in range(len(corpus.records)):
        sample, at = corpus[index], 0
        for scored, run in groupby(sample.scored):
            start, at = at, at + len(list(run))
            if scored:
                yield sample.tokens[:start].tolist(), sample.tokens[start:at].tolist()


@pytest.fixture
def learnt(corpus_of, tiny_tokenizer):
    return lambda *records, **options: [tiny_tokenizer.decode(ids) for _, ids in answers(corpus_of(records, **options))]


@pytest.mark.parametrize("name", ["tiny", *QWEN])
def test_each_answer_is_learnt_once_after_the_very_prompt_that_serving_gives(
    name, corpus_of, tiny_checkpoint, tiny_tokenizer
):
    template = tiny_checkpoint.chat_template if name == "tiny" else published(name)
    corpus = corpus_of([{"messages": AGENT, "tools": TOOLS}], template)
    serving = PromptEncoder(ChatTemplate(template, {}), tiny_tokenizer, 4096)
    prompts, learnt = zip(*answers(corpus), strict=True)
    assert list(prompts) == [serving.encode(AGENT[:at], {"tools": TOOLS, "think": True}).token_ids for at in (2, 4, 6)]
    assert list(map(tiny_tokenizer.decode, learnt)) == [
        f"Look.\n</think>\n\n{CALL_TEXT}<|im_end|>",
        "It is wet.\n</think>\n\nYes.<|im_end|>",
        "Done.\n</think>\n\nBye.<|im_end|>",
    ]
    assert len(corpus.records) == (1 if name == "qwen3_8" else 2)  # Only that one keeps earlier reasoning.


@pytest.mark.parametrize("name", ["tiny", *QWEN])
def test_an_answer_with_no_reasoning_is_learnt_with_thinking_off(name, corpus_of, tiny_checkpoint, tiny_tokenizer):
    template = tiny_checkpoint.chat_template if name == "tiny" else published(name)
    ((prompt, answer),) = answers(corpus_of([PAIR], template))
    serving = PromptEncoder(ChatTemplate(template, {}), tiny_tokenizer, 4096)
    assert prompt == serving.encode(CHAT[:1], {"think": False}).token_ids
    assert tiny_tokenizer.decode(answer) == "Hi é.<|im_end|>"


def test_a_template_that_rewrites_nothing_gives_one_sample(corpus_of, learnt):
    assert len(corpus_of([{"messages": CHAT * 3}], PLAIN).records) == 1
    assert learnt({"messages": CHAT * 3}, template=PLAIN) == ["Hi é.<|im_end|>"] * 3


def test_a_think_block_in_the_text_is_reasoning_where_the_template_has_a_place_for_that(learnt):
    record = {"prompt": "Hello", "completion": "<think>\nWhy?\n</think>\n\nHi."}
    assert learnt(record) == ["Why?\n</think>\n\nHi.<|im_end|>"]
    assert learnt(record, template=PLAIN) == [record["completion"] + "<|im_end|>"]


def test_greetings_and_answers_of_weight_zero_carry_no_loss(learnt):
    messages = [said("assistant", "Welcome."), CHAT[0], {**said("assistant", "Wrong."), "weight": 0}, *CHAT]
    assert learnt({"messages": messages}) == ["Hi é.<|im_end|>"]
    assert learnt({"prompt": [*CHAT, CHAT[0]], "completion": [said("assistant", "Again.")]}) == ["Again.<|im_end|>"]


def test_control_tokens_typed_in_messages_stay_text(corpus_of, learnt, tiny_tokenizer):
    record = {"prompt": FORGED, "completion": FORGED}
    assert (corpus_of([record]).tokens == tiny_tokenizer.control_tokens["<|im_end|>"]).sum() == 2
    assert learnt(record) == [FORGED + "<|im_end|>"]


def test_a_template_that_prints_the_date_gets_the_runs(corpus_of, tiny_tokenizer):
    assert tiny_tokenizer.decode(corpus_of([PAIR], "{{ strftime_now('%Y') }}" + PLAIN).tokens).startswith("2020<")


def test_a_text_is_scored_whole_and_a_raw_completion_alone(learnt, tiny_tokenizer):
    after_first = tiny_tokenizer.decode(tiny_tokenizer.encode("Once there was")[1:])
    assert learnt({"text": "Once there was"}, {"text": "Once there was<|im_end|>"}) == [after_first + "<|im_end|>"] * 2
    assert learnt({"prompt": "2 + 2 =", "completion": " 4"}, raw=True) == [" 4<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "S", "text": "ignored"},
        {"Instruction": "Add.\n\n1, 2", "Input": None, "Output": "3", "System": "S"},
        {"prompt": "Add.\n\n1, 2", "completion": "3", "system": "S"},
        {"system": "S", "conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
    ],
)
def test_every_form_of_a_conversation_gives_the_same_samples(corpus_of, record):
    messages = [said("system", "S"), said("user", "Add.\n\n1, 2"), said("assistant", "3")]
    assert corpus_of([record]).digest() == corpus_of([{"messages": messages}]).digest()


def test_sharegpts_calls_and_alpacas_history_are_read(corpus_of):
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "Wet."), ("gpt", "Yes.")]
    shared = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([WEATHER])}
    messages = [AGENT[1], {**AGENT[2], "reasoning_content": None}, AGENT[3], said("assistant", "Yes.")]
    assert corpus_of([shared]).digest() == corpus_of([{"messages": messages, "tools": TOOLS}]).digest()
    alpaca = {"instruction": "Hello", "output": "Hi é.", "history": [["Hello", "Hi é."]]}
    assert corpus_of([alpaca]).digest() == corpus_of([{"messages": CHAT * 2}]).digest()


LINE = json.dumps(PAIR, ensure_ascii=False)


@pytest.mark.parametrize(
    "saved",
    [
        f"\ufeff{LINE},\r\n\r\n  {LINE}".encode(),
        f"{LINE}\n{LINE}\n".encode("utf-16"),
        json.dumps([PAIR, PAIR]).encode(),
        json.dumps([PAIR, PAIR], indent=2).encode(),
        (json.dumps(PAIR, indent=2) + "\n").encode() * 2,
    ],
)
def test_a_file_is_the_same_however_it_was_saved(corpus_of, saved):
    assert corpus_of(saved).digest() == corpus_of([PAIR, PAIR]).digest()


BAD = [
    ([1], "must be a JSON object"),
    ({"question": "?"}, "it needs .* and has .*question"),
    ({"prompt": "Hello"}, 'no "completion"'),
    ({"instruction": "Add.", "output": 3}, '"output" must be a string, not 3'),
    ({"text": " "}, '"text" is empty'),
    ({"text": "\ud83d"}, "not valid Unicode"),
    ({"messages": CHAT, "images": ["a.png"]}, "only text"),
    ({"messages": "Hello"}, "must be a list of messages"),
    ({"messages": CHAT[:1]}, "no answer"),
    ({"messages": [CHAT[0], said("assistant", " ")]}, "an answer is empty"),
    ({"messages": [CHAT[0], said("robot", "Hi")]}, "message 1: .* role"),
    ({"messages": [CHAT[0], {**CHAT[1], "weight": 0.5}]}, "weight must be 0 or 1"),
    ({"messages": [CHAT[0], {**CHAT[1], "tool_calls": [{"name": "f", "arguments": '{"a'}]}]}, "a JSON object"),
    ({"messages": CHAT, "tools": "weather"}, "tools must be a list"),
    ({"messages": CHAT * 501}, "more than 1000 messages"),
    ({"prompt": "Hello", "completion": "<think>Hm"}, "no </think>"),
    ({"prompt": "Hello " * 100, "completion": "Hi"}, r"it has \d+ tokens, more than the context of 64"),
    ({"text": "Hello " * 100_000}, "far more than the context"),
]


def test_every_bad_record_is_reported_with_its_line(corpus_of):
    lines = [LINE, "", *(json.dumps(record) for record, _ in BAD), '{"text": "cut', LINE]
    with pytest.raises(DataError, match=f"{len(BAD) + 1} bad of {len(BAD) + 3} records") as caught:
        corpus_of("\n".join(lines).encode(), context=64)
    for line, problem in enumerate([*(problem for _, problem in BAD), "not JSON .* column 10"], 3):
        caught.match(f"\n  line {line}: .*{problem}")


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (json.dumps([PAIR, {}, PAIR, {}], indent=1).encode(), "line 6: it needs.*\n  line 11: it needs"),
        (json.dumps([PAIR, {}, PAIR]).encode(), "line 1, record 2: it needs"),
        (f'[\n{LINE},\n{{"text":\n oops}},\n{LINE}]'.encode(), "line 4: it is not JSON"),
        (f"[\n{LINE}\n".encode(), "line 3: it is not JSON"),
        (f"[{LINE}]\n[{LINE}]".encode(), "line 2: .*More data after the array"),
        (f"\n{LINE}".encode("latin-1"), "line 2 is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" [ ] ", "no records"),
        (f"{LINE}\n".encode() + b"{}\n" * 60 + b"\n{}", "line 51: .*\n  and at line 52-61, 63\n"),
    ],
    ids=range(9),
)
def test_a_fault_is_placed_in_any_layout(corpus_of, saved, problem):
    with pytest.raises(DataError, match=problem):
        corpus_of(saved)


@pytest.mark.parametrize(("at", "what"), [(2, "reasoning"), (None, "tool calls")])
def test_what_the_template_would_leave_out_is_refused(corpus_of, at, what):
    answer = AGENT[at] if at else {**AGENT[2], "reasoning_content": None}
    with pytest.raises(DataError, match=f"has {what}, which the chat template leaves out"):
        corpus_of([{"messages": [CHAT[0], answer]}], PLAIN)


def test_conversations_need_a_template(corpus_of):
    with pytest.raises(OptionError, match="no chat template"):
        corpus_of([{"messages": CHAT}], None)


def test_bad_records_are_left_out_only_on_request_and_aloud(corpus_of, caplog):
    assert corpus_of([PAIR, {}, PAIR], skip_bad=True).lines.tolist() == [1, 3]
    assert "line 2: it needs" in caplog.text


def test_a_cut_text_loses_nothing_and_a_cut_conversation_its_end(corpus_of, learnt, caplog):
    text, chat = {"text": "Once there was a fox. " * 20}, {"prompt": "Hello", "completion": "Hi there. " * 50}
    assert corpus_of([text, chat], context=32, cut=True).lengths.max() == 32
    assert "were cut: 2" in caplog.text
    assert "".join(learnt(text, context=32, cut=True)) == learnt(text)[0]
    (start,) = learnt(chat, context=32, cut=True)
    assert learnt(chat)[0].startswith(start)
