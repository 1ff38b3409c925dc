"""Compare our prompts with transformers' `apply_chat_template`, token for token, on random conversations.

    python -m scripts.compare_prompts CHECKPOINT_DIR [TEMPLATE.jinja ...] --oracle PYTHON

The checkpoint gives the tokenizer, and its own template is always tried.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from deltaloom.chat.prompt import PromptEncoder
from deltaloom.chat.template import ChatTemplate
from deltaloom.formats.checkpoint import open_checkpoint
from scripts.oracle import oracle_parser

ORACLE = """
import json, sys
from transformers import PreTrainedTokenizerFast

# AutoTokenizer may pick a class with a pre-tokenizer of its own, as it does for SmolLM2.
tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[1])
for line in sys.stdin:
    try:
        print(json.dumps(tokenizer.apply_chat_template(**json.loads(line), return_dict=False)))
    except Exception:
        print("null")
"""
WORDS = ["fox", " a < b && c", "\n", "  ", "\t", "中文", "cafe\u0301", '"', "007", "🙂"]
WORDS += ["<think>", "</think>", "<", "user"]
VALUES = [1, 2.5, True, None, [1, "é"], {"b": 1, "a": [None]}]


def random_request(rng: random.Random) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    def text() -> str:
        return "".join(rng.choices(WORDS, k=rng.randrange(6)))

    def message(role: str) -> dict[str, Any]:
        made: dict[str, Any] = {"role": role, "content": text()}
        if role == "assistant" and rng.random() < 0.6:
            made["reasoning_content"] = text()
        if role == "assistant" and rng.random() < 0.5:
            arguments = {name: rng.choice([text(), *VALUES]) for name in rng.sample("zyx", rng.randrange(4))}
            made["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
            made["tool_calls"] *= rng.randint(1, 2)
        return made

    roles = rng.choices(["user", "assistant", "tool", "system", "developer"], [20, 30, 20, 1, 1], k=rng.randrange(7))
    messages = [message(role) for role in [*rng.choice([[], ["system"]]), "user", *roles]]
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": text()}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in "fg"]
    choices = {
        "enable_thinking": [True, False],
        "preserve_thinking": [True, False],
        "reasoning_effort": ["low", "medium", "xhigh"],
    }
    last = messages[-1]
    can_continue = last["role"] == "assistant" and last["content"].strip() and "tool_calls" not in last
    return messages, {
        "tools": rng.choice([None, tools]),
        "template_kwargs": {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5},
        "continue_final": bool(can_continue) and rng.random() < 0.5,
    }


def main() -> None:
    parser = oracle_parser(__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("templates", type=Path, nargs="*")
    parser.add_argument("--count", type=int, default=1000, help="conversations for each template")
    args = parser.parse_args()

    model, rng = open_checkpoint(args.checkpoint), random.Random(0)
    tokenizer, requests = model.load_tokenizer(), [random_request(rng) for _ in range(args.count)]
    sources = {"its own": model.chat_template, **{path.name: path.read_text("utf-8") for path in args.templates}}
    failed = False
    for name, source in sources.items():
        questions = (
            {
                "conversation": messages,
                "chat_template": source,
                "tools": settings["tools"],
                "add_generation_prompt": not settings["continue_final"],
                "continue_final_message": settings["continue_final"],
                **settings["template_kwargs"],
            }
            for messages, settings in requests
        )
        command = [args.oracle, "-c", ORACLE, args.checkpoint]
        answers = subprocess.check_output(command, input="\n".join(map(json.dumps, questions)), text=True)
        encoder = PromptEncoder(ChatTemplate(source, model.template_tokens), tokenizer, 4096)
        ours = [encoder.encode(*request).token_ids for request in requests]
        pairs = [pair for pair in zip(ours, map(json.loads, answers.splitlines()), strict=True) if pair[1]]
        wrong = [pair for pair in pairs if pair[0] != pair[1]]
        print(f"{name}: transformers took {len(pairs)} of {len(requests)}, and {len(wrong)} differ")
        for token_ids in wrong[0] if wrong else ():
            print(f"  {tokenizer.decode(token_ids)!r}")
        failed |= bool(wrong) or not pairs
    sys.exit(failed)


if __name__ == "__main__":
    main()
