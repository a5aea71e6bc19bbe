"""A study's folder: which study it is for, and which of its runs need not be made again."""

import fcntl
import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from recallbench.base.errors import BadInput
from recallbench.base.files import require_unused, reserved, write_text
from recallbench.data import Dataset
from recallbench.data.hashing import file_hash
from recallbench.records import Run
from recallbench.records.manifest import FORMAT_VERSION as RUN_FORMAT_VERSION
from recallbench.studies.changes import differences
from recallbench.studies.study_file import Study

FORMAT_VERSION = 1

_PLAN = "study.json"
_RESULTS = "results.json"
_LOCK = ".lock"
_CHANGES_SHOWN = 3


@contextmanager
def claimed(folder: Path, study: Study, dataset: Dataset) -> Iterator[None]:
    """Hold the folder for this study. Refuse one that holds a different study's runs, or is in use."""
    plan = _plan(study, dataset)
    if not ((folder / _PLAN).exists() or (folder / _LOCK).exists()):
        _start(folder)
    with (folder / _LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"Another command is running the study in {folder}. Wait for it, or give --out.") from None
        _refuse_newer(folder)
        # Until a run has finished there is nothing to keep apart, so a mistake in the file can simply be mended.
        if any(is_finished(path) for path in folder.iterdir()):
            _require_same(folder, plan)
        else:
            # They may be of the file as it was, and under names that no attempt will claim again.
            for manifest in sorted(folder.glob("[0-9]*-*/manifest.json")):
                set_aside(manifest.parent)
        write_text(folder / _PLAN, json.dumps(plan, indent=2))
        # If this attempt is cut short, an earlier one's results must not pass for its own.
        (folder / _RESULTS).unlink(missing_ok=True)
        yield


def is_finished(path: Path) -> bool:
    """Whether a run got to its end with its log intact. One that is known to be invalid is no result."""
    try:
        run = Run.open(path)
        return run.was_scored and bool((run.stored_scores() or {"valid": True})["valid"])
    except BadInput:
        return False


def save_results(folder: Path, document: Mapping[str, object]) -> None:
    write_text(folder / _RESULTS, json.dumps(document))


def planned_runs(folder: Path) -> dict[Path, str | None]:
    """Each run of the study in this folder, if there is one, with the reason if it could not be made."""
    if not (folder / _PLAN).is_file():
        return {}
    try:
        names = [run["folder"] for run in json.loads((folder / _PLAN).read_bytes())["run"].values()]
        ended = (folder / _RESULTS).exists()
        failures = json.loads((folder / _RESULTS).read_bytes())["failures"] if ended else {}
        return {folder / name: failures.get(name) for name in names}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{folder} has a damaged {_PLAN} or {_RESULTS}. Name its runs, and not the folder.") from error


def set_aside(run: Path) -> None:
    """Make way for another attempt, and keep what this one logged."""
    if run.exists():
        places = (run.parent / "abandoned" / f"{run.name}-{attempt}" for attempt in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        run.rename(place)


def _start(folder: Path) -> None:
    """Once the lock's file is in the folder, every other kind of command finds it used."""
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with reserved(folder):
        (folder / _LOCK).touch()


def _plan(study: Study, dataset: Dataset) -> dict[str, object]:
    """What decides the results. Comments, layout, `connect` and the folders' own places do not."""
    queries, configurations = dataset.queries("all"), study.configurations
    files = {path for configuration in configurations for path in configuration.files}
    if missing := sorted(path for path in files if not path.is_file()):
        raise BadInput(f"{missing[0]} does not exist. Paths in a study file are relative to the file.")
    hashes = {path: file_hash(path) for path in files}
    return {
        "format_version": FORMAT_VERSION,
        "dataset": dataset.hashes.model_dump()
        | {"metric": dataset.metric, "queries": queries.list_hash, "query_vectors": queries.vector_hash},
        "configurations": len(configurations),
        "run": {
            str(number): {"folder": one.name, **one.written, **{path.name: hashes[path] for path in one.files}}
            for number, one in enumerate(configurations, 1)
        },
    }


def _refuse_newer(folder: Path) -> None:
    """A later release's runs cannot be opened, and would otherwise pass for damaged ones and be made again."""
    formats = {_PLAN: FORMAT_VERSION, "[0-9]*-*/manifest.json": RUN_FORMAT_VERSION}
    for pattern, newest in formats.items():
        for file in folder.glob(pattern):
            with suppress(ValueError, KeyError, TypeError):
                if (version := json.loads(file.read_bytes())["format_version"]) > newest:
                    raise BadInput(f"{file} has format {version}, newer than this release reads. Upgrade recallbench.")


def _require_same(folder: Path, plan: dict[str, object]) -> None:
    try:
        stored = dict(json.loads((folder / _PLAN).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise BadInput(f"{folder / _PLAN} is missing or damaged. Give another --out.") from None
    # The order of a file's keys shapes its folders' names, so those come last as a reason.
    if changes := sorted(differences(stored, plan), key=lambda change: change.name.endswith(".folder")):
        listed = "; ".join(map(str, changes[:_CHANGES_SHOWN])) + ("; ..." if len(changes) > _CHANGES_SHOWN else "")
        raise BadInput(
            f"The study has changed since its runs in {folder} were made ({listed}). "
            "Undo the change to resume, or give another --out."
        )
