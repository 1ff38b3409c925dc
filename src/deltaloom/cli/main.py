"""The `deltaloom` command."""

import sys
from typing import Annotated

import typer

from deltaloom.cli.bench import bench
from deltaloom.cli.check import check
from deltaloom.cli.merge import merge
from deltaloom.cli.plan import plan
from deltaloom.cli.profile import profile
from deltaloom.cli.run import run
from deltaloom.cli.serve import serve
from deltaloom.cli.terminal import printable
from deltaloom.cli.train import train
from deltaloom.errors import DeltaloomError

# Plain help and errors, because rich takes longer to import than all else that `--help` needs.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(run)
app.command()(serve)
app.command()(train)
app.command()(merge)
app.command()(plan)
app.command()(profile)
app.command()(check)
app.command()(bench)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"deltaloom {version('deltaloom')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Run, serve and fine-tune hybrid Gated DeltaNet language models, such as Qwen3.5."""


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # A terminal may lack a model's characters.
    try:
        app(prog_name="deltaloom")
    except (DeltaloomError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
