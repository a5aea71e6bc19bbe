"""A run's scores, for someone who has not read the docs."""

from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text

from recallbench.base.numerals import significant
from recallbench.base.quantities import format_bytes
from recallbench.cli.cells import milliseconds, plain_table, share
from recallbench.cli.output import stdout
from recallbench.cli.write_summary import write_parts
from recallbench.records import IndexStats, RunManifest
from recallbench.scoring import Scores, Slice
from recallbench.stats import Estimate

_MOST_SLICINGS = 6
_MEANINGS = {
    "ann_recall@": "the share of the true nearest neighbours that came back",
    "ann_recall_ties@": "the same, accepting any neighbour that is equally near",
    "nn_found@": "how often the single nearest came back",
    "nDCG@": "relevance of the ranking, by the judgments (1 is ideal)",
}


def print_scores(scores: Scores) -> None:
    for part in _parts(scores):
        stdout.print(part, soft_wrap=isinstance(part, str | Text))


def _parts(scores: Scores) -> Iterator[RenderableType]:
    for problem in scores.problems:
        yield Text(f"INVALID: {problem}", style="bold red")
    # Another corpus in the service, or a withheld recall, changes how all the rest reads.
    early = [note for note in scores.notes if note.check in ("unknown_ids", "unsettled_writes")]
    yield from (Text(str(note), style="bold yellow") for note in early)
    if scores.manifest:
        yield Text(_title(scores.manifest), style="bold")
    yield _queries_line(scores)
    yield ""
    yield from _quality(scores)
    yield ""
    yield from _requests(scores)
    if scores.manifest:
        yield from _latency(scores)
    if scores.writes:
        yield from write_parts(scores.writes)
    if scores.manifest and scores.manifest.index:
        yield _index_line(scores.manifest.index)
    yield from _slices(scores)
    yield from (Text(f"Note: {note}", style="yellow") for note in scores.notes if note not in early)
    for goal in scores.goals:
        yield Text(
            f"Goal {goal.goal}: {'met' if goal.met else 'NOT met'} ({goal.reason}).",
            style="green" if goal.met else "red",
        )
    if scores.path:
        yield f"The run is in {scores.path}"


def _stepwise(scores: Scores) -> bool:
    return bool(scores.writes and scores.writes.steps)


def _title(manifest: RunManifest) -> str:
    load, link = manifest.workload.load, manifest.dataset
    if load is None:
        offered = "unloaded: each query once, one at a time"
    elif load.closed_loop:
        offered = f"{load.concurrency:,} requests in flight"
    else:
        offered = "a recorded trace" if load.trace else f"{load.rate:,.6g} requests/s ({load.arrivals})"
    if writes := manifest.workload.writes:
        offered += f", runbook {writes.runbook}" if writes.rate is None else f", {writes.rate:,.6g} writes/s"
    synthetic = " (synthetic data)" if link.synthetic else ""
    deadline = f"deadline {manifest.workload.deadline_s * 1e3:,.6g} ms"
    return f"{manifest.label} on {link.name}{synthetic}\n{offered}, {deadline}, {manifest.setup.transport} transport"


def _queries_line(scores: Scores) -> str:
    counts, manifest = scores.queries, scores.manifest
    line = f"{counts.total:,} queries" + (f", split {scores.split}" if scores.split else "")
    if scores.split not in (None, "all"):
        line += f" (--split all uses all {manifest.dataset.queries:,})" if manifest else " (--split all uses them all)"
    apart = {
        "with no vector": counts.no_vector,
        "not asked": counts.not_asked,
        "with nothing eligible": counts.empty_population,
    }
    line += "".join(f"; {count:,} {what}" for what, count in apart.items() if count) + "."
    if manifest and manifest.workload.filter:
        line += f" Filter: {manifest.workload.filter}"
    if scores.test_uses:
        line += f"\nThis is measurement {scores.test_uses} on the test queries."
        line += " Choose settings on validation." * (scores.test_uses > 1)
    return line


def _quality(scores: Scores) -> Iterator[RenderableType]:
    columns: dict[str, Mapping[str, Estimate]] = {}
    if any(not name.startswith(("ann_", "nn_")) for name in scores.exact_measures):
        columns["exact search"] = scores.exact_measures
    if scores.loaded and not _stepwise(scores):
        columns["unloaded"] = scores.unloaded_measures
    columns["delivered"] = scores.measures
    table = plain_table("Quality", *columns)
    for name in scores.measures:
        table.add_row(name, *(share(estimates.get(name)) for estimates in columns.values()))
    yield table
    legend = ["Brackets are 95% intervals. A failed request scores 0."]
    if len(columns) == 3:
        legend.append("Exact search shows the embedding's loss, unloaded adds the index's, delivered adds the load's.")
    legend += [
        f"{name}: {text}." for name in scores.measures for start, text in _MEANINGS.items() if name.startswith(start)
    ]
    if scores.criterion:
        legend.append(f"Relevant means: {scores.criterion}")
    yield Text("\n".join(legend), style="dim")


def _requests(scores: Scores) -> Iterator[str]:
    requests, timing = scores.requests, scores.timing
    failures = {
        "timed out": requests.timeout,
        "errors": requests.error,
        "dropped": requests.dropped,
        "lost": requests.lost,
    }
    outcomes = "".join(
        f", {count:,} {what} ({count / requests.scheduled:.1%})" for what, count in failures.items() if count
    )
    line = f"Requests: {requests.scheduled:,} scheduled, {requests.ok:,} answered{outcomes}."
    if scores.loaded and timing.offered_rate is not None:
        line += f" Offered {timing.offered_rate:,.0f}/s, answered {timing.answered_rate:,.0f}/s."
        line += f" {scores.queries.distinct:,} distinct queries, each asked about {scores.queries.reuse:,.1f} times."
    yield line
    yield from (f"  {count:,} x {message}" for message, count in list(scores.errors.items())[:3])
    found = ", ".join(f"{count:,} {fault}" for fault, count in scores.faults.items() if count)
    unchecked = ", ".join(fault for fault, count in scores.faults.items() if count is None)
    yield f"Faults in answers: {found or 'none'}" + (f" (not checked: {unchecked})." if unchecked else ".")
    if short := scores.faults.get("short"):
        yield (
            f"  {short:,} of {requests.ok:,} answers left out results, though more documents were eligible. An index "
            "does that when it stops searching too soon, most often under a filter. Raise its search effort."
        )
    if len(scores.repeats) > 1 and not _stepwise(scores):
        headline = next(iter(scores.measures))
        each = (
            f"{share(Estimate(repeat.measures[headline].value))}, {milliseconds(repeat.timing.latency_ms['p99'])}"
            for repeat in scores.repeats
        )
        yield f"Each repeat's {headline} and p99 (ms): {'; '.join(each)}."


def _latency(scores: Scores) -> Iterator[RenderableType]:
    timing = scores.timing
    rows = {
        "delivered": timing.latency_ms,
        "  of which send lag": timing.send_lag_ms,
        "  queued in the adapter": timing.queue_ms,
        "  inside the backend": timing.backend_ms,
        "unloaded": scores.unloaded_timing.latency_ms if scores.loaded and scores.unloaded_timing else {},
        "the harness's own floor": scores.floor.latency_ms if scores.floor else {},
    }
    statistics = ("p50", "p90", "p99", "p99.9", "max")
    table = plain_table("Latency (ms)", *statistics)
    for label, estimates in rows.items():
        if label == "delivered" or any(estimate.value is not None for estimate in estimates.values()):
            table.add_row(label, *(milliseconds(estimates.get(name)) for name in statistics))
    yield ""
    yield table
    remarks = []
    if (p99 := timing.latency_ms["p99"]).low is not None and p99.high is not None:
        remarks.append(f"p99 lies between {significant(p99.low)} and {significant(p99.high)} ms.")
    elif p99.samples_needed:
        remarks.append(f"An interval for p99 needs {p99.samples_needed:,} requests.")
    if any(estimate.failed for estimate in timing.latency_ms.values()):
        remarks.append('"failed": that percentile lands among failed requests.')
    if not timing.includes_queueing:
        remarks.append("A closed loop leaves out queueing; --rate shows what users would wait.")
    yield Text(" ".join(remarks) + "\n", style="dim")


def _index_line(index: IndexStats) -> str:
    facts = ["size unknown" if index.rows is None else f"{index.rows:,} vectors"]
    if index.total_memory_bytes is not None:
        facts.append(format_bytes(index.total_memory_bytes))
    facts += [
        f"{what} in {seconds:,.2f} s"
        for what, seconds in (("loaded", index.ingest_s), ("built", index.build_s))
        if seconds
    ]
    details = (index.evidence[name] for name in ("index", "caution") if index.evidence.get(name))
    return "\n  ".join([f"Index: {', '.join(facts)}.", *details])


def _slices(scores: Scores) -> Iterator[RenderableType]:
    """The best and worst of each way of slicing. The JSON has them all."""
    headline = next(iter(scores.measures))
    groups: dict[str, list[tuple[float, Slice]]] = {}
    for part in scores.slices:
        # A split is no kind of query, so there is nothing to learn from a weak one.
        if part.by != "split" and headline in part.measures and (value := part.measures[headline].value) is not None:
            groups.setdefault(part.by, []).append((value, part))
    table = plain_table(f"{headline} by", "lowest slice", "highest slice")
    for by, parts in list(groups.items())[:_MOST_SLICINGS]:
        parts.sort(key=lambda pair: pair[0])
        if parts[0][0] < parts[-1][0]:
            table.add_row(by, *(f"{part.value}: {share(part.measures[headline])}" for _, part in (parts[0], parts[-1])))
    if table.row_count:
        yield ""
        yield table
