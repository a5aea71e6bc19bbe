"""From the command line to a subcommand's function."""

import importlib
from typing import Annotated

import typer

from recallbench.base.errors import BadInput
from recallbench.cli.options import SectionedCommand

# Each module has a function `command`, and imports the heavy libraries inside it, so that --help is quick.
COMMANDS = {
    "demo": "demo",
    "import": "import_",
    "add-queries": "add_queries",
    "export": "export",
    "reference": "reference",
    "serve": "serve",
    "check": "check",
    "run": "run",
    "score": "score",
    "compare": "compare",
    "replay": "replay",
    "tune": "tune",
    "capacity": "capacity",
    "selectivity": "selectivity",
    "dims": "dims",
    "report": "report",
    "watch": "watch",
    "dashboard": "dashboard",
    "worker": "worker",
}


def invoke(arguments: list[str]) -> int:
    """Returns the exit code."""
    command = typer.main.get_command(_app(arguments[0]))
    try:
        with command.make_context("recallbench", list(arguments)) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        raise BadInput(f"{error.format_message()} See --help.") from None
    return 0


def _app(first_argument: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_overview)
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        app.command(name, cls=SectionedCommand)(importlib.import_module(f"recallbench.cli.{COMMANDS[name]}").command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"recallbench {version('recallbench')}")
        raise typer.Exit


def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Measure what the users of a vector retrieval service get: recall, relevance and latency under load.

    Exit codes: 0 done; 1 a gate, goal or check was not met; 2 bad input; 3 the run is invalid or could not be made.
    """
