"""The examples in README.md and docs/ run as they are written, and the pages' links lead somewhere.

An example is one command of an `sh` block, or a `python` block. A page's examples run in order, in one scratch folder.
What a comment gives after `# prints:` must be in the output. A server takes a free port in place of 8000.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from typer.main import get_command

from deltaloom.cli.main import app
from tests.server.running import PATIENCE, Server

pty = pytest.importorskip("pty")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Every example runs, unless one of these patterns is found in it.
LEFT_OUT = {
    r"\.gguf\b": "needs a large model's file",
    r"^(pip|pytest) ": "is what CI did to get here",
    r"\bscripts[/.]": "is a measurement, for an idle machine or beside another engine",
    r"--against\b": "needs llama.cpp",
    r"--replicas\b|\bray\b|^serve ": "starts Ray, which tests/fleet does in a namespace with no network",
    r"\bclaude$": "needs a third party's agent",
    r"\bPeftModel\b": "needs torch",
}
HUB_MODEL = "HuggingFaceTB/"  # These run apart, so that a page is still tested where the hub cannot be reached.
DATA_READERS = {"json": json.loads, "toml": tomllib.loads, "text": str, "": str}
DOCUMENTED_URL = "http://127.0.0.1:8000"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def examples(page):
    """Each one's language and code."""
    for language, block in FENCED.findall(page.read_text("utf-8")):
        if language == "sh":
            yield from (("sh", line) for line in block.replace("\\\n", "").splitlines() if line)
        elif language not in DATA_READERS:
            yield language, block


def is_left_out(code):
    return any(re.search(pattern, re.sub(r"\s+# .*", "", code)) for pattern in LEFT_OUT)


def runs_with_its_page(code):
    return not is_left_out(code) and HUB_MODEL not in code


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A current folder that has what a reader's would, with the `deltaloom` of this environment on the path."""
    for name in "README.md", "examples", "tests":
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")


def shell(command):
    """Runs it at a terminal, where a chat is told "Hello" and then Ctrl-D."""
    with ExitStack() as stack:
        keyboard, terminal = (stack.enter_context(os.fdopen(end, "r+b", 0)) for end in pty.openpty())
        keyboard.write(b"Hello\n\x04")
        return subprocess.run(["sh", "-c", command], stdin=terminal, capture_output=True, text=True, timeout=PATIENCE)


@contextmanager
def serve(command):
    with Path("server.log").open("wb") as log:
        words = [*shlex.split(command, comments=True), "--port", "0"]
        with subprocess.Popen(words, stdout=log, stderr=log) as process:
            try:
                yield Server(process, Path(log.name)).url
            finally:
                process.kill()


def aimed_at(server_url, code):
    """No example may reach any server but the one that its page has started."""
    for url in re.findall(r"\w+://[^/\s\"']+", code):
        assert server_url and url == DOCUMENTED_URL, f"this page has started no server at {url}"
        code = code.replace(url, server_url)
    return code


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(runs_with_its_page(code) for _, code in examples(page))],
    ids=lambda page: page.stem,
)
def test_examples_run_and_print_what_they_say(page, clone, capsys):
    names, url = {}, None
    with ExitStack() as servers:
        for language, code in examples(page):
            if not runs_with_its_page(code):
                continue
            if language == "python":
                exec(aimed_at(url, code), names)
                output = capsys.readouterr().out
            elif code.startswith("deltaloom serve "):
                servers.close()
                url, output = servers.enter_context(serve(code)), ""
            else:
                assert language == "sh", f"no rule runs a block of {language}"
                done = shell(re.sub(r"^curl ", "curl --fail-with-body ", aimed_at(url, code)))
                assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"
                output = done.stdout
            for expected in re.findall(r"# prints: (.*)", code):
                assert expected in output, code


@pytest.mark.parametrize("command", [code for page in PAGES for _, code in examples(page) if HUB_MODEL in code])
def test_a_hub_model_is_fetched_and_answers(command, clone):
    done = shell(command)
    if re.search(r"cannot be reached|HF_HUB_OFFLINE|the hub answered HTTP 5", done.stderr):
        pytest.skip(done.stderr)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr


@each_page
def test_what_is_left_out_still_parses(page):
    commands = get_command(app).commands
    for language, code in examples(page):
        if language == "python":
            compile(code, page.name, "exec")
        elif is_left_out(code) and "deltaloom" in (words := shlex.split(code, comments=True)):
            name, *arguments = words[words.index("deltaloom") + 1 :]
            commands[name].make_context(name, arguments)
    for language, block in FENCED.findall(page.read_text("utf-8")):
        DATA_READERS.get(language, str)(block)


@each_page
def test_the_scripts_and_examples_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    paths = re.findall(r"(?<![\w/])(?:scripts|examples)/[\w/]+\.\w+", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert set(re.findall(r"-m scripts\.(\w+)", text)) <= {path.stem for path in (ROOT / "scripts").iterdir()}


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"(?:\]\(|src=\")(?!https?:)([^)\"]+)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in prose(readme)] == []
    (command,) = [code for _, code in examples(readme) if "pytest" in code]
    assert set(command.split(" && ")) <= set((ROOT / ".ci" / "run").read_text("utf-8").splitlines())
