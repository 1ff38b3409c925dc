"""The `deltaloom` command, in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "deltaloom"]


def deltaloom(*arguments, stdin=b"", command=COMMAND, cwd=None):
    """Its exit status, stdout and stderr."""
    done = subprocess.run([*command, *map(str, arguments)], input=stdin, cwd=cwd, capture_output=True, timeout=600)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def output(*arguments, **options):
    """The stdout of a command that succeeds."""
    status, stdout, stderr = deltaloom(*arguments, **options)
    assert status == 0, stderr
    return stdout


def refusal(*arguments, **options):
    """The one line that a mistake gets."""
    status, stdout, stderr = deltaloom(*arguments, **options)
    assert (status, stdout, len(stderr.splitlines())) == (1, "", 1), stderr
    return stderr


def after(prelude):
    """A `command` that runs this Python first."""
    return [sys.executable, "-c", f"{prelude}\nfrom deltaloom.cli.main import main\nmain()"]
