"""A run folder: the manifest, the exact query list and the request log. Only `scores.json` is derived."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from recallbench.base.checked_json import read_checked, write_checked
from recallbench.base.errors import BadInput
from recallbench.base.files import staged_folder, write_text
from recallbench.churn import Changes
from recallbench.data import Dataset, Queries, open_dataset
from recallbench.records.digest import scores_digest
from recallbench.records.manifest import FORMAT_VERSION, IndexStats, Phase, RunManifest
from recallbench.records.trial import Trial, TrialWriter

_MANIFEST = "manifest.json"
_FINAL_INDEX = "index.json"
_SCORES = "scores.json"


@dataclass(frozen=True)
class Run:
    path: Path
    manifest: RunManifest

    @classmethod
    def create(cls, path: Path, manifest: RunManifest, queries: Queries, changes: Changes | None = None) -> Self:
        """The folder appears before any request is sent, so that whatever is logged can be scored."""
        with staged_folder(path) as scratch:
            write_checked(scratch / _MANIFEST, manifest.model_dump(mode="json"))
            queries.save(scratch)
            if changes is not None:
                changes.save(scratch)
        return cls(path, manifest)

    @classmethod
    def open(cls, path: Path | str) -> Self:
        file = Path(path) / _MANIFEST
        if not file.is_file():
            raise BadInput(f"{path} is not a run folder: it has no {_MANIFEST}.")
        stored = read_checked(file, FORMAT_VERSION)
        if "planned_trials" not in stored:
            raise BadInput(f"{path} is not a run folder. If it is a dataset, measure it with `recallbench run`.")
        if (final := Path(path) / _FINAL_INDEX).exists():
            stored["index"] = read_checked(final)
        try:
            return cls(Path(path), RunManifest.model_validate(stored))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                raise BadInput(f"{file} has {field}, which this release does not know. Upgrade recallbench.") from error
            raise BadInput(f"{file} is damaged: {field}: {first['msg']}.") from error

    @cached_property
    def queries(self) -> Queries:
        queries = Queries.load(self.path)
        recorded = (self.manifest.workload.queries_hash, self.manifest.system.query_vectors_hash)
        if (queries.list_hash, queries.vector_hash) != recorded:
            raise BadInput(f"The query list in {self.path} is not the one that the run sent.")
        return queries

    @cached_property
    def changes(self) -> Changes:
        """The planned writes of a run that has any."""
        changes, writes = Changes.load(self.path), self.manifest.workload.writes
        if writes is None or changes.hash != writes.changes_hash:
            raise BadInput(f"The writes in {self.path} are not those that the run sent.")
        return changes

    def dataset(self, given: Dataset | Path | str | None = None) -> Dataset:
        """The dataset that the run measured: as given, else where it was relative to the run, else where it was."""
        link = self.manifest.dataset
        if given is None:
            places = self.path / link.path_from_run, Path(link.path)
            found = [Dataset.open(place) for place in places if (place / _MANIFEST).is_file()]
        else:
            found = [open_dataset(given)]
        if not found:
            raise BadInput(f"The dataset of {self.path} is no longer at {link.path}. Say where it is with --data.")
        for dataset in found:
            if not self._differences(dataset):
                return dataset
        differences = ", ".join(self._differences(found[0]))
        raise BadInput(f"{found[0].path} is not the dataset that {self.path} measured: its {differences} differ.")

    def trials(self, phase: Phase) -> list[Trial]:
        """Every planned trial of a phase, those that never started included."""
        return [Trial(self._trial_path(phase, number)) for number in range(self.manifest.planned_trials.get(phase, 0))]

    def start_trial(self, phase: Phase, number: int) -> TrialWriter:
        return TrialWriter(self._trial_path(phase, number))

    def verify(self) -> None:
        """Refuse a log that has changed since it was written."""
        for trial in self._all_trials():
            trial.verify()

    def with_final_index(self, index: IndexStats) -> "Run":
        """Record the index's statistics after the load, when they include peak memory and the plans really used."""
        write_checked(self.path / _FINAL_INDEX, index.model_dump(mode="json"))
        return Run(self.path, self.manifest.model_copy(update={"index": index}))

    @property
    def was_scored(self) -> bool:
        """Scores are the last thing that a run writes."""
        return (self.path / _SCORES).exists()

    def save_scores(self, document: Mapping[str, object]) -> None:
        stored = {**document, "digest": self._digest(document)}
        write_text(self.path / _SCORES, json.dumps(stored, indent=2, allow_nan=False))

    def stored_scores(self) -> dict[str, Any] | None:
        """What `save_scores` was given, unless it, the manifest, the log or the scorer has changed since."""
        try:
            document = json.loads((self.path / _SCORES).read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        self.verify()
        intact = isinstance(document, dict) and document.pop("digest", None) == self._digest(document)
        return document if intact else None

    def _digest(self, document: Mapping[str, object]) -> str:
        return scores_digest(document, [self.manifest.fingerprint(), *map(Trial.fingerprint, self._all_trials())])

    def _all_trials(self) -> list[Trial]:
        return [trial for phase in self.manifest.planned_trials for trial in self.trials(phase)]

    def _trial_path(self, phase: Phase, number: int) -> Path:
        return self.path / "log" / f"{phase}-{number + 1}"

    def _differences(self, dataset: Dataset) -> list[str]:
        workload, system, hashes = self.manifest.workload, self.manifest.system, dataset.hashes
        same = {
            "ids": hashes.ids == workload.ids_hash,
            "attributes": hashes.attributes == workload.attributes_hash,
            "judgments": hashes.judgments == workload.judgments_hash,
            "vectors": hashes.vectors == system.vectors_hash,
            "metrics": dataset.metric == system.metric,
        }
        return [name for name, equal in same.items() if not equal]
