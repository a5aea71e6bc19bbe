"""The report of a comparison of embeddings and dimensions."""

from collections.abc import Sequence
from pathlib import Path

from recallbench.report import charts
from recallbench.report.figures import Chart, Figure, Row, Spec
from recallbench.report.page import Page, Section, Tile, Tone, write_page
from recallbench.report.wording import NO_FIGURE, count, interval, score, size, with_interval
from recallbench.stats import Estimate
from recallbench.studies.dims import CandidateRecord, DimsRecord

# Series at one width stand this far apart on the logarithmic axis, so that their intervals do not hide each other.
_DODGE = 1.035


def dims_report(record: DimsRecord, out: Path | str, export: Path | str | None = None) -> list[Path]:
    """Write the page, and its tables into the folder `export`. Returns those tables' files."""
    return write_page(_page(record), Path(out), Path(export) if export else None)


def _page(record: DimsRecord) -> Page:
    values = {"record": record, "measure": record.protocol.measure, "change": _change, "bounds": _bounds}
    optional = [
        ("Through the backend", "serving", any(row.serving for row in record.rows)),
        ("Stability across seeds", "stability", any(row.stability for row in record.rows)),
        ("Slices", "slices", bool(record.baseline.slices)),
        ("Failure cases", "failures", any(row.failure_cases for row in record.rows)),
    ]
    sections = [
        Section("Quality against dimension", "dims/quality.html", values, [_quality(record)]),
        *(Section(title, f"dims/{name}.html", values) for title, name, applies in optional if applies),
        Section("What was compared", "dims/protocol.html", values),
    ]
    return Page(
        title=f"{count(len(record.candidates), 'candidate')} against {record.protocol.dataset}",
        answer=record.conclusion,
        tone=_tone(record),
        caveats=[*record.notes, *_caveats(record)],
        tiles=_tiles(record),
        sections=sections,
    )


def _tone(record: DimsRecord) -> Tone:
    if not record.valid:
        return "invalid"
    return "plain" if record.confirmation is None else "good" if record.confirmation.confirmed else "bad"


def _caveats(record: DimsRecord) -> list[str]:
    protocol = record.protocol
    found = ["The data is synthetic, so these figures say little about any real corpus."] if protocol.synthetic else []
    if protocol.test_uses and (record.confirmation or protocol.split != "validation"):
        found.append(f"The test queries had been measured {count(protocol.test_uses, 'time')}, this one included.")
    return found


def _tiles(record: DimsRecord) -> list[Tile]:
    if (chosen := record.selected) is None or chosen.validation is None:
        return []
    tiles = [
        Tile("Selected", chosen.name, f"space {chosen.space.id}"),
        Tile("Vectors", size(chosen.vector_bytes), f"against {size(record.baseline.vector_bytes)}"),
    ]
    for split, found in (("validation", chosen.validation), ("test", record.confirmation)):
        if found:
            tiles.append(Tile(f"Change on {split}", _change(found.difference.value), _bounds(found.difference)))
    return tiles


def _quality(record: DimsRecord) -> Figure:
    protocol = record.protocol
    series = list(dict.fromkeys(map(_series, record.rows)))
    measures = dict.fromkeys([protocol.measure, *record.baseline.exact_measures])
    rows = [_row(record, row, measure, series) for measure in measures for row in record.rows]
    widths = sorted({row.dim for row in record.rows})
    scale = {"type": "log", "domain": [widths[0] / 1.25, widths[-1] * 1.25], "nice": False}
    shared: Spec = {
        "x": charts.number("_x", "Dimension", scale=scale, axis={"values": widths, "format": "d"}),
        "color": charts.category("series"),
    }
    tip = charts.tooltip(Candidate="candidate", Score="_score", Change="_change", Vectors="_size")

    def layers(value: str, low: str, high: str, title: str) -> list[Spec]:
        return [
            charts.layer({"type": "line", "opacity": 0.5}, y=charts.quality(value, title), **shared),
            charts.layer(
                {"type": "rule", "strokeWidth": 2}, y=charts.quality(low, title), y2={"field": high}, **shared
            ),
            charts.layer(charts.DOT, y=charts.quality(value, title), tooltip=tip, **shared),
        ]

    dashed = {"type": "rule", "strokeDash": [5, 4], "color": charts.RED}
    margin = {"transform": [{"sample": 1}]} | charts.layer(dashed, y={"datum": -protocol.margin})
    scores = charts.titled(
        f"Exact search, split {protocol.split}", *layers("value", "low", "high", "Score"), height=260
    )
    changes = charts.titled(
        "Change from the baseline, paired by query. The dashed line is the margin.",
        *layers("change", "change_low", "change_high", "Change"),
        margin,
    )
    return Figure("dims", rows, [Chart(scores), Chart(changes, {"measure": protocol.measure})], ["measure"])


def _row(record: DimsRecord, row: CandidateRecord, measure: str, series: Sequence[str]) -> Row:
    estimate = row.exact_measures[measure]
    change = (row.difference or Estimate(0.0, 0.0, 0.0)) if measure == record.protocol.measure else Estimate()
    return {
        "candidate": row.name,
        "series": _series(row),
        "dim": row.dim,
        "vector_bytes": row.vector_bytes,
        "measure": measure,
        "value": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "change": change.value,
        "change_low": change.low,
        "change_high": change.high,
        "_x": row.dim * _dodge(row, record.rows, series),
        "_score": with_interval(score(estimate), interval(estimate)),
        "_change": with_interval(_change(change.value), _bounds(change)),
        "_size": size(row.vector_bytes),
    }


def _dodge(row: CandidateRecord, rows: Sequence[CandidateRecord], series: Sequence[str]) -> float:
    beside = sorted((other for other in rows if other.dim == row.dim), key=lambda other: series.index(_series(other)))
    place = [other.name for other in beside].index(row.name) - (len(beside) - 1) / 2
    return float(_DODGE ** (place * min(1, 8 / len(beside))))


def _series(row: CandidateRecord) -> str:
    return row.method + ("" if row.storage == "float32" else f", {row.storage}")


def _change(value: float | None) -> str:
    return NO_FIGURE if value is None else f"{value:+.4f}"


def _bounds(estimate: Estimate) -> str:
    return "" if estimate.low is None else f"{_change(estimate.low)} to {_change(estimate.high)}"
