from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from recallbench.base.errors import BadInput, RunFailed
from recallbench.base.imports import import_numpy_at_rest
from recallbench.cli.options import Json
from recallbench.cli.run_flags import with_run_flags
from recallbench.settings import RunSettings, flag_name


@with_run_flags()
def command(
    data: Annotated[
        Path, Argument(metavar="DATA | STUDY.toml", help="A dataset folder, or a file of settings for many runs.")
    ],
    flags: dict[str, Any],
    out: Annotated[Path | None, Option(metavar="RUN", help="The run's folder. Default: a new one under runs/.")] = None,
    json: Json = False,
) -> None:
    """Measure a backend or a running service: recall, relevance and latency.

    With neither --rate, --concurrency nor --trace, each query is asked once, one at a time. A study that was
    interrupted resumes when it is run again.
    """
    if data.suffix.lower() == ".toml" and not data.is_dir():
        if flags:
            raise BadInput(f"{flag_name(next(iter(flags)))} does not apply with a study. Set it in {data}.")
        return _study(data, out, json)
    return _measure(data, RunSettings(**flags), out, json)


def _measure(data: Path, settings: RunSettings, out: Path | None, as_json: bool) -> None:
    """Each process starts as soon as it can, and imports its libraries while this one does."""
    from recallbench.loadgen import Generator

    with ExitStack() as processes:
        generator = processes.enter_context(
            Generator(settings.workers, settings.remote_workers, settings.master_listen)
        )
        import_numpy_at_rest()
        from recallbench.adapters import AdapterSpec, start_adapter

        spec = AdapterSpec.for_run(settings)
        adapter = processes.enter_context(start_adapter(spec, wait=False)) if spec else None

        from recallbench.cli.ending import end_with_scores
        from recallbench.cli.live import live_progress
        from recallbench.runner import run

        scores = run(data, settings, out, generator=generator, adapter=adapter, progress=live_progress())
    return end_with_scores(scores, as_json)


def _study(path: Path, out: Path | None, as_json: bool) -> None:
    from recallbench.cli.ending import exit_for
    from recallbench.cli.frontier_table import print_points
    from recallbench.cli.milestones import Milestones
    from recallbench.cli.output import print_json, stdout
    from recallbench.studies.study import run_study

    found = run_study(path, out, progress=Milestones())
    if as_json:
        print_json(found.to_json())
    else:
        if found.points:
            print_points(found.points)
        lines = [f"{name} could not be made: {reason}" for name, reason in found.failures.items()]
        if uses := max((point.scores.test_uses or 0 for point in found.points), default=0):
            lines.append(f"The test queries have now been measured {uses:,} times. Choose settings on validation.")
        if not found.valid:
            lines.append("The same command tries the failed and invalid runs again, and keeps the rest.")
        stdout.print("\n".join([*lines, f"The runs are in {found.path}"]), soft_wrap=True)
    if found.failures:
        raise typer.Exit(RunFailed.exit_code)
    exit_for(*(point.scores for point in found.points))
