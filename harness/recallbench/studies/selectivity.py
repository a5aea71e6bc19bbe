"""How a service fares as a filter keeps less and less of the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recallbench.base.errors import BadInput
from recallbench.base.files import reserved
from recallbench.base.progress import SILENT, Progress
from recallbench.data import UNIFORM_COLUMN, Dataset, open_dataset
from recallbench.reference.selectivity import SWEEP_SHARES, SelectiveFilter, selectivity_filters
from recallbench.runner import Bench, Job, RunSettings, Service, fresh_folder, measure_interleaved
from recallbench.scoring import Scores


@dataclass(frozen=True)
class SelectivityPoint:
    filter: SelectiveFilter
    scores: Scores

    def to_json(self) -> dict[str, object]:
        return {"filter": self.filter.text, "kept": self.filter.kept, "run": self.scores.to_json()}


def selectivity_sweep(
    data: Dataset | Path | str,
    settings: RunSettings,
    out: Path | str | None = None,
    *,
    column: str = UNIFORM_COLUMN,
    shares: Sequence[float] = SWEEP_SHARES,
    progress: Progress = SILENT,
) -> list[SelectivityPoint]:
    """A run for each share, on one build, filtered by a threshold on `column`."""
    dataset = open_dataset(data)
    if settings.filter is not None:
        raise BadInput("The sweep chooses the filters, so --filter does not apply.")
    if column == UNIFORM_COLUMN and column not in dataset.attribute_schema.names:
        raise BadInput("Name a number or timestamp attribute with --column, or import with --seeded-attributes.")
    # Shares that would name the same folder, such as 0.7% and 0.007, are one.
    filters = selectivity_filters(dataset, column, sorted({float(f"{share:g}") for share in shares}))
    folder = Path(out) if out else fresh_folder("selectivity")
    with reserved(folder), Bench(settings, progress) as bench:
        jobs = {
            folder / f"keep-{chosen.share:g}": Job.prepare(dataset, replace(settings, filter=chosen.text))
            for chosen in filters
        }
        with Service(next(iter(jobs.values())), progress) as service:
            scored = measure_interleaved(bench, [(service, job, path) for path, job in jobs.items()])
    return [SelectivityPoint(*point) for point in zip(filters, scored, strict=True)]
