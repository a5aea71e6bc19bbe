"""The commands that a page of the manual shows, and a way to follow them that a busy machine cannot upset."""

import importlib
import json
import re
import shlex

import typer
from typer.testing import CliRunner

from recallbench.cli.dispatch import COMMANDS
from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(page):
    """Each command's arguments as written, except that latency goals and deadlines are too long to miss."""
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line) for line in re.sub(r"(p99<=|--deadline )\d+m?s", r"\g<1>60s", script).splitlines()]


def follow(command, *more, code=0):
    """Run it in this process, where `steady_machine` reaches it, and give its output. Flags in `more` win."""
    program, name, *arguments = command
    assert program == "recallbench"
    app = typer.Typer()
    app.command()(importlib.import_module(f"recallbench.cli.{COMMANDS[name]}").command)
    result = CliRunner().invoke(app, [*arguments, *map(str, more)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def follow_json(command, *more, code=0):
    return json.loads(follow(command, *more, "--json", code=code))
