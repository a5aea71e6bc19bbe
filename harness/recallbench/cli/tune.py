from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from recallbench.base.errors import BadInput, RunFailed
from recallbench.cli.options import Data, Json, assignments
from recallbench.cli.run_flags import with_run_flags
from recallbench.settings import RunSettings

if TYPE_CHECKING:
    from recallbench.studies.tuning import Tuning


@with_run_flags(without=("backend", "split", "trace", "speed"))
def command(
    data: Data,
    flags: dict[str, Any],
    backend: Annotated[
        list[str] | None, Option("--backend", metavar="BACKEND", help="A backend to try. Repeatable.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=V1,V2,...", help="Values to try for a search or build parameter. Repeatable."),
    ] = None,
    minimize: Annotated[
        str, Option(metavar="OBJECTIVE", help="The cost: a percentile, mean, memory, peak_memory or build_time.")
    ] = "p50",
    rebuilds: Annotated[int, Option(metavar="N", help="Also confirm on N new builds of the chosen index.")] = 0,
    out: Annotated[Path | None, Option(metavar="DIR", help="The runs' folder. Default: a new one under runs/.")] = None,
    json: Json = False,
) -> None:
    """Find the cheapest configuration that meets every --require goal, and confirm it on the test queries.

    Each backend's effort parameter is searched for, unless --sweep or --param gives it values.
    """
    settings = RunSettings(**flags, backend=backend[0] if backend else None)
    sweeps = {name: _values(name, text) for name, text in assignments("--sweep", sweep).items()}

    from recallbench.cli.ending import GOAL_NOT_MET
    from recallbench.cli.milestones import Milestones
    from recallbench.cli.output import print_json
    from recallbench.studies.tuning import tune

    found = tune(
        data,
        settings,
        out,
        backends=backend or (),
        sweeps=sweeps,
        minimize=minimize,
        rebuilds=rebuilds,
        progress=Milestones(),
    )
    if json:
        print_json(found.to_json())
    else:
        _show(found)
    if not (found.confirmed and found.valid):
        raise typer.Exit(GOAL_NOT_MET if found.valid else RunFailed.exit_code)


def _values(name: str, text: str) -> list[str]:
    values = [value.strip() for value in text.split(",")]
    if not all(values):
        raise BadInput(f"--sweep takes values between commas, as in {name}=16,32,64, not {text!r}.")
    return values


def _show(found: "Tuning") -> None:
    from recallbench.cli.frontier_table import print_points
    from recallbench.cli.output import stdout

    guided = f", after {len(found.probes)} unloaded probes" if found.probes else ""
    stdout.print(f"On {found.candidates[0].scores.queries.distinct:,} validation queries{guided}", style="bold")
    print_points(found.points)
    for number, trial in enumerate(found.confirmations):
        scores = trial.scores
        stdout.print(
            f"\nOn {scores.queries.distinct:,} test queries" + f", rebuild {number}" * (number > 0), style="bold"
        )
        for goal in scores.goals:
            stdout.print(f"{goal.goal}: {'met' if goal.met else 'NOT met'} ({goal.reason}).", soft_wrap=True)
    stdout.print()
    for note in found.notes:
        stdout.print(f"Note: {note}", style="yellow", soft_wrap=True)
    stdout.print(found.answer, style="bold green" if found.confirmed and found.valid else "bold red", soft_wrap=True)
    stdout.print(f"The runs are in {found.path}", soft_wrap=True)
