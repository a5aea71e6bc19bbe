from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from recallbench.cli.options import Data, Json
from recallbench.cli.run_flags import with_run_flags
from recallbench.settings import RunSettings

if TYPE_CHECKING:
    from recallbench.studies.capacity import Capacity


@with_run_flags(without=("concurrency", "trace", "speed"))
def command(
    data: Data,
    flags: dict[str, Any],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The trials' folder. Default: a new one under runs/.")
    ] = None,
    max_rate: Annotated[float | None, Option(metavar="R", help="Never offer more than this.")] = None,
    precision: Annotated[float, Option(metavar="SHARE", help="Stop once the limit is known this closely.")] = 0.05,
    json: Json = False,
) -> None:
    """Find the highest offered rate that meets every --require goal.

    Here --rate is where the search starts, --duration defaults to 5s and --warmup to 1s for each trial, and --repeats
    (3 unless you give more than 1) is for the trial that confirms the answer.
    """
    from recallbench.base.errors import RunFailed
    from recallbench.cli.ending import GOAL_NOT_MET
    from recallbench.cli.milestones import Milestones
    from recallbench.cli.output import print_json
    from recallbench.studies.capacity import ANY_RATE, capacity

    settings = RunSettings(**{"rate": ANY_RATE, **flags})
    found = capacity(data, settings, out, max_rate=max_rate, precision=precision, progress=Milestones())
    if json:
        print_json(found.to_json())
    else:
        _show(found)
    if found.rate is None:
        raise typer.Exit(RunFailed.exit_code if found.limited_by == "generator" else GOAL_NOT_MET)


def _show(found: "Capacity") -> None:
    from recallbench.cli.cells import milliseconds, plain_table, share
    from recallbench.cli.output import stdout

    headline = next(iter(found.unloaded.measures))
    table = plain_table("Offered/s", "Answered/s", headline, "p50 ms", "p99 ms", "Goals")
    for trial in found.trials:
        scores, latency = trial.scores, trial.scores.timing.latency_ms
        table.add_row(
            f"{trial.rate:,.6g}",
            f"{scores.timing.answered_rate or 0:,.0f}",
            share(scores.measures[headline]),
            milliseconds(latency["p50"]),
            milliseconds(latency["p99"]),
            trial.verdict + (f" ({len(scores.repeats)} repeats pooled)" if trial.confirming else ""),
        )
    if found.trials:
        stdout.print(table, "")
    if found.rate is None and found.limited_by == "generator":
        answer = "The capacity is unknown: the generator fell behind, which says nothing of the service."
    elif found.rate is None:
        answer = "No rate was shown to meet the goals."
    elif found.limited_by == "service":
        answer = f"Capacity: {found.rate:,.6g} requests/s."
    else:
        limit = "The generator" if found.limited_by == "generator" else "--max-rate"
        answer = f"Capacity: at least {found.rate:,.6g} requests/s. {limit} kept the search from going higher."
    stdout.print(answer, style="bold")
    stdout.print(f"{found.reason}\nThe trials are in {found.path}", soft_wrap=True)
