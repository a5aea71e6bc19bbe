"""The comparison from start to end: the representation first, then the index, then what is delivered."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from recallbench.base.files import require_unused, staged_folder
from recallbench.base.progress import SILENT, Progress
from recallbench.data import Dataset, open_dataset
from recallbench.runner import fresh_folder
from recallbench.scoring.slots import Mask
from recallbench.stats import Floats, paired_difference
from recallbench.studies.dims.candidates import Candidate, centring_alone, plan_candidates
from recallbench.studies.dims.derived import Recipe
from recallbench.studies.dims.evaluation import Evaluation, Protocol, can_score, deciding_measure
from recallbench.studies.dims.findings import candidate_record, notes, protocol_record
from recallbench.studies.dims.record import CandidateRecord, Confirmation, DimsRecord, Selection, Serving
from recallbench.studies.dims.selection import judge_losses, select
from recallbench.studies.dims.serving import require_startable, serve_all
from recallbench.studies.dims.settings import DimsSettings, Source


def compare_dimensions(
    data: Source, settings: DimsSettings, out: Path | str | None = None, *, progress: Progress = SILENT
) -> DimsRecord:
    """Hold each candidate against `data`. The record and the projections go in `out`, by default under `runs/`."""
    folder, baseline = Path(out) if out else fresh_folder("dims"), open_dataset(data)
    require_unused(folder)
    deciding_measure(baseline, settings)
    baseline.queries(settings.split, settings.filter)
    if run_settings := settings.run_settings:
        require_startable(baseline, run_settings, progress)
    planned = plan_candidates(baseline, settings, progress)
    with staged_folder(folder) as scratch:
        record = _with_notes(_ExactStudy(baseline, settings, scratch, progress).compare(*planned, str(folder)))
        record.save(scratch)
    if run_settings:
        datasets = {row.name: Dataset.open(folder / row.dataset) if row.dataset else baseline for row in record.rows}
        record = _with_notes(_with_serving(record, serve_all(datasets, run_settings, folder, progress)))
        record.save(folder)
    return record


class _ExactStudy:
    """A candidate's vectors are on disk only while they are needed, so disk use does not grow with their number."""

    def __init__(self, data: Dataset, settings: DimsSettings, folder: Path, progress: Progress) -> None:
        self._data, self._settings, self._folder, self._progress = data, settings, folder, progress
        self._scratch = folder / "scratch"
        self._protocols: dict[str, Protocol] = {}
        self._found: dict[tuple[str, str], Evaluation] = {}
        self._baseline: list[Dataset] = []
        self._baseline_recipes: Sequence[Recipe] = ()

    def compare(self, baseline: Candidate, candidates: Sequence[Candidate], path: str) -> DimsRecord:
        data, settings = self._data, self._settings
        self._baseline = self._build(baseline, self._scratch / "baseline", keep=False)
        self._baseline_recipes = baseline.recipes
        shown = self._protocol(settings.split)
        selecting = self._protocol("validation") if can_score(data, "validation", settings.filter) else None
        if selecting and not settings.method and self._centring_harms(candidates, selecting):
            self._progress.say(
                f"Centring alone lowers {selecting.measure}, so svd, which is PCA without it, is tried too."
            )
            _, candidates = plan_candidates(data, replace(settings, method=["pca", "svd"]), self._progress)
        if settings.split != "validation" and data.manifest.counts.test:
            data.note_test_use(f"dims --split {settings.split}, {len(candidates)} candidates")
        rows = []
        for candidate in candidates:
            self._evaluate(candidate, list(self._protocols), keep=bool(settings.run))
            rows.append(candidate_record(candidate, self._found[candidate.name, settings.split], shown, data))
        first = candidate_record(baseline, shown.baseline, shown, data)
        selection = Selection(outcome="none", reason="None: there are no validation queries to select on.")
        if selecting:
            rows = self._judged(rows, selecting)
            score = selecting.estimate(selecting.baseline.values[selecting.measure]).value or 0
            selection = select(rows, first, score, selecting.measure, settings.margin)
        chosen = next((candidate for candidate in candidates if candidate.name == selection.name), None)
        confirmation = self._confirm(chosen) if chosen else None
        rows = [self._exported(row, candidate) for row, candidate in zip(rows, candidates, strict=True)]
        shutil.rmtree(self._scratch, ignore_errors=True)
        return DimsRecord(
            path=path,
            protocol=protocol_record(data, shown, settings),
            selection=selection,
            confirmation=confirmation,
            baseline=first,
            candidates=rows,
            notes=[],
        )

    def _centring_harms(self, candidates: Sequence[Candidate], validation: Protocol) -> bool:
        """As when queries and items have different means. That loss would pass for the cost of fewer dimensions."""
        if (centred := centring_alone(candidates)) is None:
            return False
        self._evaluate(centred, ["validation"], keep=False)
        change = paired_difference(validation.units(validation.differences(self._found[centred.name, "validation"])))
        return change.high is not None and change.high < 0

    def _protocol(self, split: str) -> Protocol:
        if split not in self._protocols:
            self._protocols[split] = Protocol(self._baseline, split, self._settings, SILENT)
        return self._protocols[split]

    def _build(self, candidate: Candidate, scratch: Path, *, keep: bool) -> list[Dataset]:
        """A dataset for each seed. `keep` puts the first where it will stay."""
        kept = self._folder / "datasets" / candidate.name
        folders = [scratch / str(number) for number in range(len(candidate.recipes))]
        folders[0] = kept if keep else folders[0]
        with self._progress.step(f"Making {candidate.name}", len(folders) * len(self._data.vectors)) as advance:
            return [
                Dataset.open(folder)
                if folder.exists()
                else recipe.build(self._data, self._settings.filter, folder, advance)
                for recipe, folder in zip(candidate.recipes, folders, strict=True)
            ]

    def _evaluate(self, candidate: Candidate, splits: Sequence[str], *, keep: bool) -> None:
        scratch = self._scratch / "candidate"
        seeds = self._build(candidate, scratch, keep=keep)
        with self._progress.step(f"Searching {candidate.name} exactly"):
            for split in splits:
                found = self._protocol(split).evaluate(seeds, from_baseline=candidate.method != "trained")
                self._found[candidate.name, split] = found
        shutil.rmtree(scratch, ignore_errors=True)
        if candidate.method == "trained" and self._data.judgments is not None and splits:
            self._put_on_equal_terms(candidate, splits)

    def _put_on_equal_terms(self, candidate: Candidate, splits: Sequence[str]) -> None:
        """Lacking irrelevant items spares a candidate their competition, so the baseline is spared it too."""
        catalogues = [recipe.embedding.kept for recipe in candidate.recipes]
        if all(kept is None for kept in catalogues):
            return
        keys = [None if kept is None else kept.tobytes() for kept in catalogues]
        with self._progress.step(f"Searching the baseline among the items of {candidate.name}"):
            bars = {key: self._bars(kept, splits) for key, kept in dict(zip(keys, catalogues, strict=True)).items()}
        for split in splits:
            bar = np.mean([bars[key][split] for key in keys], axis=0)
            self._found[candidate.name, split] = replace(self._found[candidate.name, split], bar=bar)

    def _bars(self, kept: Mask | None, splits: Sequence[str]) -> dict[str, Floats]:
        """By split, the mean over the baseline's seeds."""
        folder, by_seed = self._scratch / "narrowed", []
        for seed, recipe in enumerate(self._baseline_recipes):
            narrowed = None
            if kept is not None and (embedding := recipe.embedding.narrowed(kept)):
                part = replace(recipe, embedding=embedding)
                narrowed = part.build(self._data, self._settings.filter, folder, lambda rows: None)
            by_seed.append({split: self._protocol(split).bar(seed, narrowed) for split in splits})
            shutil.rmtree(folder, ignore_errors=True)
        return {split: np.mean([bars[split] for bars in by_seed], axis=0) for split in splits}

    def _judged(self, rows: Sequence[CandidateRecord], protocol: Protocol) -> list[CandidateRecord]:
        differences = [protocol.units(protocol.differences(self._found[row.name, "validation"])) for row in rows]
        judgements = judge_losses(differences, protocol.count, self._settings.margin)
        return [row.model_copy(update={"validation": one}) for row, one in zip(rows, judgements, strict=True)]

    def _confirm(self, chosen: Candidate) -> Confirmation | None:
        """Also keeps the chosen candidate's dataset, for `run` and `tune`."""
        testable = can_score(self._data, "test", self._settings.filter)
        if testable and self._settings.split == "validation":
            self._data.note_test_use(f"dims, confirming {chosen.name}")
        self._evaluate(chosen, ["test"] if testable else [], keep=True)
        if not testable:
            return None
        protocol, found = self._protocol("test"), self._found[chosen.name, "test"]
        [judged] = judge_losses([protocol.units(protocol.differences(found))], protocol.count, self._settings.margin)
        return Confirmation(
            **dict(judged),
            confirmed=judged.verdict == "within",
            score=protocol.estimate(found.values[protocol.measure]),
            baseline_score=protocol.estimate(protocol.baseline.values[protocol.measure]),
        )

    def _exported(self, row: CandidateRecord, candidate: Candidate) -> CandidateRecord:
        paths = {"projection": f"projections/{row.name}.npz", "dataset": f"datasets/{row.name}"}
        if candidate.method != "trained" or candidate.storage != "float32":
            candidate.recipes[0].export(self._folder / paths["projection"])
        return row.model_copy(update={key: path for key, path in paths.items() if (self._folder / path).exists()})


def _with_serving(record: DimsRecord, results: Mapping[str, Serving | str]) -> DimsRecord:
    def served(row: CandidateRecord) -> CandidateRecord:
        result = results[row.name]
        return row.model_copy(update={"serving_error" if isinstance(result, str) else "serving": result})

    return record.model_copy(
        update={"baseline": served(record.baseline), "candidates": list(map(served, record.candidates))}
    )


def _with_notes(record: DimsRecord) -> DimsRecord:
    return record.model_copy(update={"notes": list(notes(record))})
