from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from recallbench.base.errors import BadInput, RunFailed
from recallbench.cli.options import Data, Json
from recallbench.cli.run_flags import with_run_flags

if TYPE_CHECKING:
    from rich.console import RenderableType

    from recallbench.stats import Estimate
    from recallbench.studies.dims import DimsRecord

Listed = list[str] | None

_OF_A_TARGET = ("target", "tls", "tls_ca", "tls_cert", "tls_key", "keep_going", "remote_workers", "master_listen")
_OF_WRITES = ("writes", "write_mix", "changes", "runbook", "staleness", "write_deadline", "allow_writes")
_MOST_SLICES = 4


@with_run_flags(without=("require", *_OF_A_TARGET, *_OF_WRITES))
def command(
    data: Data,
    flags: dict[str, Any],
    dims: Annotated[Listed, Option(metavar="D,D...", help="The widths to reduce DATA to.")] = None,
    method: Annotated[Listed, Option(metavar="M,M", help="How to reduce it: pca (the default), svd, truncate.")] = None,
    matryoshka: Annotated[
        Listed, Option(metavar="D,D...", help="The widths that the model was trained to be truncated to.")
    ] = None,
    storage: Annotated[Listed, Option(metavar="S,S...", help="float32 (the default), float16, int8.")] = None,
    trained: Annotated[
        Listed, Option(metavar="DATA,DATA...", help="Another model or width: a dataset for each seed. Repeatable.")
    ] = None,
    baseline_seeds: Annotated[
        Listed, Option(metavar="DATA,DATA...", help="Other training seeds of DATA's own model.")
    ] = None,
    margin: Annotated[float, Option(metavar="X", help="The most of the measure that may be lost.")] = 0.01,
    data_cutoff: Annotated[str | None, Option(metavar="TEXT", help="For the record: when training data ends.")] = None,
    vector_table: Annotated[
        str | None, Option(metavar="TEXT", help="For the record: which of the model's tables was exported.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The record's folder. Default: a new one under runs/.")
    ] = None,
    json: Json = False,
) -> None:
    """Find the cheapest embedding, width and storage that loses less than a margin against DATA.

    The first task --measure decides, by default nDCG@10. The choice is made on validation queries and confirmed on test
    queries; --split only says which figures to show. With --backend, each candidate is also run through it.
    """
    from recallbench.cli.ending import GOAL_NOT_MET
    from recallbench.cli.output import TerminalProgress, print_json, stdout
    from recallbench.report.dims import dims_report
    from recallbench.studies.dims import DimsSettings, compare_dimensions
    from recallbench.studies.dims.settings import PROTOCOL_SETTINGS

    settings = DimsSettings(
        dims=_widths("--dims", dims),
        method=[name.lower() for name in _items(method)],
        matryoshka=_widths("--matryoshka", matryoshka),
        storage=[name.lower() for name in _items(storage)] or ["float32"],
        trained=[_folders(text) for text in trained or ()],
        baseline_seeds=[folder for text in baseline_seeds or () for folder in _folders(text)],
        margin=margin,
        data_cutoff=data_cutoff,
        vector_table=vector_table,
        run={name: value for name, value in flags.items() if name not in PROTOCOL_SETTINGS},
        **{name: value for name, value in flags.items() if name in PROTOCOL_SETTINGS},
    )
    record = compare_dimensions(data, settings, out, progress=TerminalProgress())
    dims_report(record, Path(record.path) / "report.html")
    if json:
        print_json(record.to_json())
    else:
        for part in _summary(record):
            stdout.print(part, soft_wrap=isinstance(part, str))
    if not record.valid:
        raise typer.Exit(RunFailed.exit_code)
    if record.confirmation and not record.confirmation.confirmed:
        raise typer.Exit(GOAL_NOT_MET)


def _items(texts: Listed) -> list[str]:
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def _widths(flag: str, texts: Listed) -> list[int]:
    try:
        return list(map(int, _items(texts)))
    except ValueError:
        raise BadInput(f"{flag} takes whole numbers, such as 64,128, not {','.join(texts or ())!r}.") from None


def _folders(text: str) -> list[str]:
    """A folder's own name may hold a comma."""
    return [text] if text and Path(text).is_dir() else _items([text])


def _summary(record: "DimsRecord") -> Iterator["RenderableType"]:
    from recallbench.base.quantities import format_bytes
    from recallbench.cli.cells import plain_table, share

    protocol, measure = record.protocol, record.protocol.measure
    yield f"Exact search on {protocol.dataset}{' (synthetic data)' * protocol.synthetic}"
    hint = "" if protocol.split == "all" else " (--split all uses them all)"
    yield f"{protocol.queries:,} queries, split {protocol.split}{hint}.\n"
    table = plain_table("Candidate", "Vectors", measure, "Change on validation", "Margin")
    for row in record.rows:
        found = row.validation
        cells = (_change(found.difference), found.verdict) if found else ("baseline" * (row is record.baseline), "")
        table.add_row(row.name, format_bytes(row.vector_bytes), share(row.exact_measures[measure]), *cells)
    yield table
    yield f"Brackets are 95% intervals, paired and Holm-corrected for changes. The margin is {protocol.margin:g}."
    if protocol.criterion:
        yield f"Relevant means: {protocol.criterion}"
    yield from _details(record)
    yield ""
    yield from (f"Note: {note}" for note in record.notes)
    yield record.conclusion
    if found := record.confirmation:
        scores = f"from {found.baseline_score.value:.3f} to {found.score.value:.3f}"
        yield f"On test, {measure} goes {scores}: {_change(found.difference)}."
    if protocol.test_uses and (record.confirmation or protocol.split != "validation"):
        yield f"This is measurement {protocol.test_uses} on the test queries."
    if (chosen := record.selected) and chosen.projection:
        yield f"Its space is {chosen.space.id}, and its projection is {Path(record.path) / chosen.projection}"
    if chosen and chosen.dataset:
        yield f"Its dataset, ready for `run` and `tune`, is {Path(record.path) / chosen.dataset}"
    yield f"The report is {Path(record.path) / 'report.html'}"


def _details(record: "DimsRecord") -> Iterator["RenderableType"]:
    from recallbench.base.quantities import format_bytes
    from recallbench.cli.cells import milliseconds, plain_table, share
    from recallbench.stats import Estimate

    measure, shown = record.protocol.measure, record.baseline.slices[:_MOST_SLICES]
    coverage = plain_table("Coverage", "items", "queries", "relevant items")
    stability = plain_table("Seeds", measure, "neighbour overlap")
    slices = plain_table(f"{measure} by", *(f"{part.by}: {part.value}" for part in shown))
    serving = plain_table("Served", "ANN recall", "exact", "delivered", "p99 ms", "memory", "N x d x 4")
    for row in record.rows:
        shares = row.coverage.items, row.coverage.queries, row.coverage.relevant
        if set(shares) - {1.0, None}:
            coverage.add_row(row.name, *("-" if part is None else f"{part:.1%}" for part in shares))
        if seeds := row.stability:
            scores = ", ".join(f"{seed.score.value:.3f}" for seed in seeds.seeds)
            stability.add_row(row.name, scores, share(seeds.neighbour_overlap))
        if shown:
            slices.add_row(row.name, *(f"{part.score.value:.3f}" for part in row.slices[:_MOST_SLICES]))
        if run := row.serving:
            # Under load each request counts equally, so the exact score is the run's own, at those weights.
            stages = run.ann_recall, run.exact_measures.get(measure), run.measures.get(measure)
            serving.add_row(
                row.name + ("" if run.valid else " INVALID"),
                *(share(Estimate(one.value) if one else None) for one in stages),
                milliseconds(run.latency_ms["p99"]),
                "-" if run.memory_bytes is None else format_bytes(run.memory_bytes),
                format_bytes(run.float32_bytes),
            )
    for table in (coverage, stability, slices, serving):
        if table.row_count:
            yield from ("", table)


def _change(estimate: "Estimate") -> str:
    numbers = (estimate.value or 0, estimate.low or 0, estimate.high or 0)
    return "{} [{}, {}]".format(*(f"{number:+z.3f}".replace("0.", ".", 1) for number in numbers))
