import json
import subprocess
import sys

import pytest

from deltaloom.cli.loading import show_progress
from tests.cli.command import COMMAND, after, deltaloom, output, refusal

RUN = ["run", "demo", "--device", "reference"]


def test_stdout_gets_only_the_answer_and_demo_is_called_a_toy():
    status, stdout, stderr = deltaloom("run", "demo", "Hello", "--think", "--temperature", "0")
    assert (status, stdout) == (0, "Hello! I am a tiny test model.\n")
    assert "toy" in stderr


def test_json_describes_the_answer_to_a_piped_prompt():
    system = "You are a helpful assistant. The key is in the cave."
    settings = "--system", system, "--stop", " cave", "--temperature", "0"
    reply = json.loads(output(*RUN, "--json", *settings, stdin=b"Where is the key?\n"))
    assert (reply["text"], reply["finish_reason"]) == ("It is in the", "stop")
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (35, len(reply["token_ids"]))
    assert reply["cost"]["matmul_ops"] > reply["cost"]["attention_ops"] > 0


@pytest.mark.parametrize("piped", [b"Once\nthere", b"Once\nthere\n", b"\xef\xbb\xbfOnce\r\nthere\r\n"])
def test_a_piped_prompt_is_the_same_however_it_was_saved(tiny_tokenizer, piped):
    reply = json.loads(output(*RUN, "--raw", "--json", "--max-tokens", "1", stdin=piped))
    assert reply["usage"]["prompt_tokens"] == len(tiny_tokenizer.encode("Once\nthere"))


def test_an_output_that_ends_in_reasoning_is_explained():
    status, stdout, stderr = deltaloom(*RUN, "Hello", "--think", "--max-tokens", "2", "--temperature", "0")
    assert (status, stdout) == (0, "")
    assert "while the model was reasoning" in stderr


def test_an_answer_can_have_a_budget_and_a_schema():
    settings = "--effort", "low", "--thinking-budget", "1", "--json-schema", '{"enum": ["Hello"]}', "--temperature", "0"
    reply = json.loads(output(*RUN, "Hello", "--json", *settings))
    assert (reply["reasoning"], json.loads(reply["text"])) == ("A", "Hello")


def test_raw_uses_no_template(tiny_tokenizer):
    reply = json.loads(output(*RUN, "Once there", "--raw", "--json", "--max-tokens", "2", "--ignore-eos"))
    assert reply["usage"]["prompt_tokens"] == len(tiny_tokenizer.encode("Once there"))
    assert (reply["finish_reason"], len(reply["token_ids"])) == ("length", 2)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["run", "./missing.gguf", "Hi"], b"", "missing.gguf"),
        ([*RUN, "Hi", "--temperature", "nan"], b"", "temperature must be"),
        ([*RUN, "Hi", "--context", "8"], b"", "context of 8"),
        ([*RUN, "Hi", "--raw", "--think"], b"", "--raw"),
        ([*RUN, "Hi", "--raw", "--effort", "low"], b"", "--raw"),
        ([*RUN, "Hi", "--json-schema", "{"], b"", "not JSON"),
        (RUN, b"", "empty"),
        (RUN, b"\xff", "UTF-8"),
    ],
)
def test_a_mistake_prints_one_line(arguments, stdin, message):
    assert message in refusal(*arguments, stdin=stdin)


def test_a_bad_flag_exits_with_2():
    status, stdout, stderr = deltaloom(*RUN, "--quant", "q1")
    assert (status, stdout, "Traceback" in stderr) == (2, "", False)


def test_a_closed_pipe_ends_the_answer_quietly():
    arguments = [*COMMAND, *RUN, "Tell me a story about a fox.", "--ignore-eos"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        process.wait(60)
        assert len(process.stderr.readlines()) == 1  # The note about the toy.


def test_help_imports_nothing_slow():
    result = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "run", "--help"], capture_output=True)
    imported = {line.split()[-1] for line in result.stderr.decode().splitlines()}
    assert b"--chat-template" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "rich", "jinja2"}


def test_the_list_of_commands_cuts_no_summary_short():
    summaries = output("--help").partition("Commands:")[2]
    assert "plan " in summaries and "..." not in summaries


def test_the_version_is_shown():
    assert output("--version").startswith("deltaloom 0.")


def test_without_a_terminal_only_a_compile_is_announced_and_only_once(capsys):
    with show_progress() as progress:
        for task in "Compiling kernels", "Loading weights":
            progress(task, 0, 2)
            progress(task, 1, 2)
    assert capsys.readouterr() == ("", "Compiling kernels...\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo", "Hi", "--json-schema", '{"type": "wizard"}'], "wizard"),
        (["run", "demo", "Hi", "--raw", "--regex", "(a"], "unclosed group"),
        (["run", "demo", "Hi", "--chat-template", "other.txt"], "not a chat template"),
        (["serve", "demo", "--port", "0", "--chat-template", "broken.jinja"], "not valid Jinja"),
    ],
)
def test_a_bad_grammar_or_template_is_reported_before_the_weights_load(tmp_path, arguments, message):
    (tmp_path / "broken.jinja").write_text("{% for message in messages %}")
    (tmp_path / "other.txt").write_text("Any text is Jinja.")
    no_weights = after("import deltaloom.llm; del deltaloom.llm.load_program")
    status, _, stderr = deltaloom(*arguments, command=no_weights, cwd=tmp_path)
    assert status == 1 and message in stderr and "Traceback" not in stderr
