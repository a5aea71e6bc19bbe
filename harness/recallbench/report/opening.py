"""What a report says first: the answer in a sentence, and what must be known beside it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recallbench.base.errors import BadInput
from recallbench.report import wording
from recallbench.report.labels import backend_name, offered_words
from recallbench.report.page import Tile, Tone
from recallbench.report.subjects import Reading, Subject
from recallbench.report.wording import count, interval, latency, percent, score
from recallbench.studies.changes import boundary

_MOST_NAMED = 8


@dataclass(frozen=True)
class Answer:
    sentence: str
    tone: Tone
    # The run that the sentence is chiefly about.
    about: Subject


def answer(reading: Reading, folder: Path | None) -> Answer:
    """`folder` holds all the runs. A search that left its conclusion there knows more than its runs can show."""
    found = _answer(reading.subjects, folder)
    if not reading.unmade:
        return found
    planned = len(reading.subjects) + len(reading.unmade)
    lacking = f"The study is incomplete: it lacks {len(reading.unmade):,} of {planned:,} runs."
    return _qualified(found, lacking)


def _qualified(found: Answer, warning: str) -> Answer:
    return replace(found, sentence=f"{warning} {found.sentence}", tone="plain" if found.tone == "good" else found.tone)


def absences(reading: Reading) -> Iterator[str]:
    by_reason: dict[str | None, list[Path]] = {}
    for path, reason in reading.unmade.items():
        by_reason.setdefault(reason, []).append(path)
    if waiting := by_reason.pop(None, None):
        yield f"Not made yet: {_names(waiting)}. Running the study again makes them."
    for reason, paths in list(by_reason.items())[:_MOST_NAMED]:
        yield f"Could not be made: {_names(paths)}. {wording.clipped(reason, 400)}"
    if empty := [path for path in reading.empty if path not in reading.unmade]:
        yield f"Left out, as they logged no request: {_names(empty)}."


def _names(runs: Sequence[Path]) -> str:
    more = f" and {len(runs) - _MOST_NAMED:,} more" if len(runs) > _MOST_NAMED else ""
    return ", ".join(run.resolve().name for run in runs[:_MOST_NAMED]) + more


def _answer(subjects: Sequence[Subject], folder: Path | None) -> Answer:
    if len(subjects) == 1:
        return Answer(run_sentence(subjects[0]), _tone(subjects[0]), subjects[0])
    for name, conclude in (("capacity.json", _capacity), ("tune.json", _tuned)):
        if folder and (file := folder / name).is_file():
            try:
                return conclude(subjects, json.loads(file.read_bytes())) or _unconfirmed(subjects, name)
            except (ValueError, KeyError, TypeError) as error:
                raise BadInput(f"{file} is damaged: {error}. Remove it to report the runs without it.") from error
    return _of_several(subjects)


def _of_several(subjects: Sequence[Subject]) -> Answer:
    valid = [subject for subject in subjects if subject.result.valid]
    if not valid:
        return Answer(f"All {len(subjects)} runs are invalid, so do not rely on their figures.", "invalid", subjects[0])
    runs = count(len(valid), "run" if len(valid) == len(subjects) else "valid run")
    if len({tuple(goal.goal for goal in subject.result.goals) for subject in valid}) == 1 and valid[0].result.goals:
        return _against_goals(valid, runs)
    return _range(valid, runs)


def run_sentence(subject: Subject) -> str:
    result, load = subject.result, subject.manifest.workload.load
    if load is None:
        when = "asked one query at a time"
    elif load.closed_loop:
        when = f"with {count(load.concurrency or 0, 'request')} in flight"
    else:
        when = f"at {count(result.rate.offered or 0, 'request')} a second"
        when += "" if load.arrivals in ("poisson", "constant") and not load.trace else " on average"
    if writes := subject.manifest.workload.writes:
        when += f" beside {count(writes.rate, 'write')} a second" if writes.rate else " over the steps of a runbook"
    p99 = result.latency_ms["p99"]
    clauses = [] if p99.failed else [f"p99 latency was {latency(p99)}"]
    if result.requests.failed or result.unsent:
        failed = f"{percent(result.failure_share.value)} of requests failed"
        clauses.append(failed + (", which puts p99 latency among the failures" if p99.failed else ""))
    sentence = f"{backend_name(subject.manifest)}, {when}, {_delivered(subject)}; {', and '.join(clauses)}."
    if not result.valid:
        return f"This run is invalid, so do not rely on its figures. As logged, {sentence}"
    if missed := [goal.goal for goal in result.goals if not goal.met]:
        return f"{sentence} It does not meet {_listed(missed)}."
    return f"{sentence} It meets {_goals(subject)}." if result.goals else sentence


def title(subjects: Sequence[Subject]) -> str:
    datasets = list(dict.fromkeys(subject.manifest.dataset.name or "an unnamed dataset" for subject in subjects))
    where = _listed(datasets) if len(datasets) <= 3 else count(len(datasets), "dataset")
    return f"{subjects[0].label if len(subjects) == 1 else count(len(subjects), 'run')} on {where}"


def caveats(subjects: Sequence[Subject]) -> list[str]:
    found = []
    invalid = sum(not subject.result.valid for subject in subjects)
    if 0 < invalid < len(subjects):
        found.append(f"Invalid runs: {invalid} of {len(subjects)}. They are marked wherever they appear.")
    if len(subjects) > 1 and (foreign := sum(bool(subject.result.unknown_ids) for subject in subjects)):
        found.append(f"In {count(foreign, 'run')} the service held another corpus, so recall there is a lower bound.")
    if any(subject.manifest.dataset.synthetic for subject in subjects):
        found.append("The data is synthetic, so these figures say little about any real corpus.")
    if uses := max(subject.manifest.test_uses or 0 for subject in subjects):
        warning = " Settings chosen by looking at them will seem better than they are." if uses > 1 else ""
        found.append(f"This is measurement {uses:,} on the test queries.{warning}")
    if len(subjects) == 1 and subjects[0].manifest.workload.filter:
        found.append(f"Every query was filtered by {wording.clipped(subjects[0].manifest.workload.filter)}")
    return found


def tiles(subject: Subject) -> list[Tile]:
    result, index = subject.result, subject.manifest.index
    found = [Tile(name, score(result.measures[name]), interval(result.measures[name])) for name in result.headlines]
    for name in ("p50", "p99"):
        estimate = result.latency_ms[name]
        detail = "lands among failures" if estimate.failed else interval(estimate, "duration")
        found.append(Tile(f"{name} latency", latency(estimate), detail))
    planned = result.requests.scheduled + result.unsent
    failures = f"{result.requests.failed + result.unsent:,} of {planned:,}"
    found.append(Tile("Failed requests", percent(result.failure_share.value), failures))
    if (load := subject.manifest.workload.load) and result.rate.answered is not None:
        offered = offered_words(load) if load.closed_loop else f"of {count(result.rate.offered or 0)}/s offered"
        found.append(Tile("Answered", f"{count(result.rate.answered)}/s", offered))
    elif index and index.total_memory_bytes:
        vectors = "" if index.rows is None else count(index.rows, "vector")
        found.append(Tile("Index memory", wording.size(index.total_memory_bytes), vectors))
    return found


def _delivered(subject: Subject) -> str:
    result = subject.result
    neighbours = f"the {result.k:,} true nearest neighbours" if result.k > 1 else "the true nearest neighbours"
    if unknown := result.unknown_ids:
        return (
            f"holds another corpus than the dataset ({percent(unknown.share)} of its ids are unknown), and delivered "
            f"between {percent(unknown.as_misses)} and {percent(unknown.as_hits)} of {neighbours}"
        )
    if result.recall.value is None:
        return "has no recall to show"
    return (
        f"delivered {percent(result.recall.value)} of {neighbours} (95% interval {interval(result.recall, 'percent')})"
    )


def _against_goals(valid: Sequence[Subject], runs: str) -> Answer:
    meeting = [subject for subject in valid if subject.result.goals_met]
    if not meeting:
        nearest = max(valid, key=lambda subject: (sum(goal.met for goal in subject.result.goals), _recall(subject)))
        return Answer(f"Of {runs}, none meets {_goals(nearest)}.", "bad", nearest)
    opening = f"Of {runs}, {len(meeting)} {'meets' if len(meeting) == 1 else 'meet'} {_goals(meeting[0])}"
    if len(meeting) == 1:
        return Answer(f"{opening}: {_brief(meeting[0])}.", "good", meeting[0])
    if not _timed_alike(meeting):
        return Answer(f"{opening}. They were timed across different boundaries, so none is ranked.", "good", meeting[0])
    best = min(meeting, key=lambda subject: (-_set_rate(subject), _p99(subject)))
    merit = "highest offered rate" if len(set(map(_set_rate, meeting))) > 1 else "lowest measured p99"
    return Answer(f"{opening}; the one with the {merit} is {_brief(best)}.", "good", best)


def _range(valid: Sequence[Subject], runs: str) -> Answer:
    if len(valid) == 1:
        return Answer(f"The only valid run is {_brief(valid[0])}.", "plain", valid[0])
    # A recall that was withheld is neither the lowest nor the same as another.
    known = [subject for subject in valid if subject.result.recall.value is not None]
    ranked = sorted(known, key=lambda subject: (_recall(subject), -_p99(subject)))
    if not ranked:
        return Answer(f"Of {runs}, none has a recall to show.", "plain", valid[0])
    if len(ranked) == 1:
        return Answer(f"Of {runs}, only one has a recall to show: {_brief(ranked[0])}.", "plain", ranked[0])
    if len(ranked) < len(valid):
        runs = f"{count(len(ranked), 'run')} with a recall to show"
    if _recall(ranked[0]) == _recall(ranked[-1]):
        fastest = f"; the lowest measured p99 is that of {_brief(ranked[-1])}" if _timed_alike(ranked) else ""
        sentence = f"All {runs} deliver the same recall{fastest}."
    else:
        sentence = f"Of {runs}, recall is highest for {_brief(ranked[-1])}, and lowest for {_brief(ranked[0])}."
    return Answer(sentence, "plain", ranked[-1])


def _capacity(subjects: Sequence[Subject], stored: Mapping[str, Any]) -> Answer | None:
    last = max(subjects, key=lambda subject: subject.manifest.created_at)
    rate, limited_by, reason = stored["rate"], stored["limited_by"], stored["reason"]
    backend = backend_name(last.manifest)
    if rate is None:
        if limited_by == "generator":
            return Answer(f"The generator, not {backend}, kept any rate from being shown. {reason}", "invalid", last)
        return Answer(f"{backend} was not shown to meet {_goals(last)} at any rate. {reason}", "bad", last)
    if not any(_set_rate(subject) == rate and _bears_out(subject, stored["confirmation"]) for subject in subjects):
        return None
    limit = " The generator was the limit, so it may sustain more." if limited_by == "generator" else ""
    at_least = "" if limited_by == "service" else "at least "
    sentence = f"{backend} sustains {at_least}{count(rate, 'request')} a second while meeting {_goals(last)}."
    return Answer(f"{sentence}{limit} {reason}", "good", last)


def _tuned(subjects: Sequence[Subject], stored: Mapping[str, Any]) -> Answer | None:
    sentence, confirmed = stored["answer"], stored["confirmed"]
    cited = [stored["validation"], stored["test"], *stored["rebuilds"]] if confirmed else []
    if not all(any(_bears_out(subject, run) for subject in subjects) for run in cited):
        return None
    on_test = [subject for subject in subjects if subject.run.path.name == "test"]
    tone: Tone = "good" if confirmed and stored["valid"] else "bad"
    return Answer(sentence, tone, on_test[0] if on_test else max(subjects, key=_recall))


def _bears_out(subject: Subject, cited: Mapping[str, Any]) -> bool:
    """Whether this is the run that a conclusion cites, and meets its goals as it is scored now."""
    same = all(subject.document[key] == cited[key] for key in ("backend", "build_params", "search_params", "requests"))
    return same and subject.run.path.name == Path(cited["path"]).name and subject.result.goals_met


def _unconfirmed(subjects: Sequence[Subject], name: str) -> Answer:
    warning = f"The conclusion in {name} is left out: a run that it rests on is missing, or no longer meets the goals."
    return _qualified(_of_several(subjects), warning)


def _brief(subject: Subject) -> str:
    result = subject.result
    return f"{subject.label} ({result.recall_name} {score(result.recall)}, p99 {latency(result.latency_ms['p99'])})"


def _timed_alike(subjects: Sequence[Subject]) -> bool:
    return all(boundary(subject.manifest) == boundary(subjects[0].manifest) for subject in subjects)


def _tone(subject: Subject) -> Tone:
    if not subject.result.valid:
        return "invalid"
    return "plain" if not subject.result.goals else "good" if subject.result.goals_met else "bad"


def _goals(subject: Subject) -> str:
    return _listed([goal.goal for goal in subject.result.goals])


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _recall(subject: Subject) -> float:
    return subject.result.recall.value or 0.0


def _p99(subject: Subject) -> float:
    value = subject.result.latency_ms["p99"].value
    return math.inf if value is None else value


def _set_rate(subject: Subject) -> float:
    load = subject.manifest.workload.load
    return (load.rate or 0.0) if load else 0.0
