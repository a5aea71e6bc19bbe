"""What a report says first, which runs it reads, and what it refuses."""

import json
import shutil
from dataclasses import replace

import pytest

from recallbench.base.errors import BadInput, RunFailed
from recallbench.loadgen import Load
from recallbench.records import Run
from recallbench.report import report
from recallbench.scoring import score_run
from recallbench.stats import Estimate
from recallbench.studies.dims import DimsSettings, compare_dimensions
from recallbench.studies.study_file import read_study
from recallbench.studies.study_folder import claimed, save_results
from tests.dims.worlds import World
from tests.report.studies import judged_dataset, measured
from tests.scoring.runs import line_dataset, make_run, request, start_run, timeout
from tests.support import recallbench_json


def test_a_folder_stands_for_its_runs(study, tmp_path):
    result = recallbench_json("report", study, study / "run0", "--out", tmp_path / "r.html", "--export", tmp_path / "t")
    assert len(result["runs"]) == 7
    assert (result["valid"], result["invalid_runs"]) == (False, [str(study / "run5")])
    assert result["answer"].startswith("Of 6 valid runs, recall is highest for test effort=high, 500/s")
    assert {str(tmp_path / "t" / f"frontier.{suffix}") for suffix in ("csv", "parquet")} < set(result["exports"])


def test_one_run_is_told_in_a_sentence(overloaded, tmp_path):
    written = report(overloaded, tmp_path / "r.html")
    assert written.answer.startswith("test, at 1,000 requests a second, delivered 60% of the 10 true nearest")
    assert "25% of requests failed" in written.answer
    page = written.path.read_text("utf-8")
    assert "The data is synthetic" in page
    assert "This is measurement 3 on the test queries" in page


def test_an_invalid_run_says_so_first(study, tmp_path):
    assert report(study / "run5", tmp_path / "r.html").answer.startswith("This run is invalid")


def test_goals_choose_among_valid_runs(tmp_path):
    dataset, goals = judged_dataset(tmp_path), {"goals": ("ann_recall@10>=0.7",)}
    weak = measured(tmp_path, dataset, backend="weak", right=5, latency_ms=1, **goals)
    assert report(weak).answer.endswith("It does not meet ann_recall@10>=0.7.")
    measured(tmp_path, dataset, backend="broken", right=10, latency_ms=0.1, report={"interrupted": True}, **goals)
    assert report(tmp_path).answer == "Of 1 valid run, none meets ann_recall@10>=0.7."
    measured(tmp_path, dataset, backend="slow", right=10, latency_ms=9, **goals)
    measured(tmp_path, dataset, backend="quick", right=9, latency_ms=3, **goals)
    assert "2 meet ann_recall@10>=0.7; the one with the lowest measured p99 is quick" in report(tmp_path).answer


@pytest.mark.parametrize(
    ("name", "conclusion", "opening"),
    [
        ("capacity", {"rate": 500, "limited_by": "service", "reason": "Why."}, "test sustains 500 requests a second"),
        ("capacity", {"rate": 500, "limited_by": "generator", "reason": "Why."}, "test sustains at least 500"),
        ("capacity", {"rate": None, "limited_by": "service", "reason": "Why."}, "test was not shown to meet p50<=1s"),
        ("tune", {"answer": "None qualifies.", "confirmed": False}, "None qualifies."),
    ],
)
def test_a_search_s_own_conclusion_outranks_its_lucky_trials(tmp_path, name, conclusion, opening):
    dataset = line_dataset(tmp_path, queries=40)
    _, last = (measured(tmp_path, dataset, rate=rate, goals=("p50<=1s",)) for rate in (1000, 500))
    (tmp_path / f"{name}.json").write_text(json.dumps(conclusion | {"confirmation": last.stored_scores()}))
    assert report(tmp_path, worst=0).answer.startswith(opening)


@pytest.mark.parametrize("name", ["capacity", "tune"])
@pytest.mark.parametrize("flaw", [None, "removed", "cut short", "missed", "of another search"])
def test_a_success_is_repeated_only_while_its_runs_bear_it_out(tmp_path, name, flaw):
    dataset, settings = line_dataset(tmp_path, queries=40), {"rate": 500, "goals": ("p50<=10ms",)}
    first, _, last = (
        measured(tmp_path, dataset, latency_ms=latency_ms, **settings)
        for latency_ms in (1, 1, 20 if flaw == "missed" else 1)
    )
    cited = last.stored_scores() | ({"backend": "other"} if flaw == "of another search" else {})
    conclusion = {
        "capacity": {"rate": 500, "limited_by": "service", "reason": "", "confirmation": cited},
        "tune": {"answer": "test sustains it.", "confirmed": True, "validation": first.stored_scores()}
        | {"valid": True, "test": cited, "rebuilds": []},
    }
    (tmp_path / f"{name}.json").write_text(json.dumps(conclusion[name]))
    if flaw in ("removed", "cut short"):
        shutil.rmtree(last.path if flaw == "removed" else last.path / "log" / "unloaded-1")
    opening = f"The conclusion in {name}.json is left out" if flaw else "test sustains"
    assert report(tmp_path, worst=0).answer.startswith(opening)


def test_a_service_with_another_corpus_gets_a_range(tmp_path):
    run = make_run(tmp_path, line_dataset(tmp_path), [request(0, [*range(8), 98, 99])])
    assert "another corpus than the dataset (20% of its ids are unknown), and delivered between 80% and 100%" in (
        report(run).answer
    )


def test_a_dead_service_is_reported(tmp_path):
    run = make_run(tmp_path, line_dataset(tmp_path), [timeout(0)] * 5, load=Load(rate=1000, duration_s=1))
    written = report(score_run(run))
    assert "delivered 0%" in written.answer
    assert "100% of requests failed" in written.answer


def test_a_run_that_logged_nothing_is_named_and_left_out(tmp_path):
    dataset = judged_dataset(tmp_path)
    measured(tmp_path, dataset)
    empty = start_run(tmp_path, dataset, {"unloaded": 1})
    written = report(tmp_path, worst=0)
    assert (written.valid, written.invalid_runs) == (False, (empty.path,))
    assert "Left out, as they logged no request: run1." in written.path.read_text("utf-8")
    with pytest.raises(RunFailed, match="no logged request"):
        report(empty)


def test_a_study_that_lacks_runs_says_so_first(tmp_path):
    dataset, folder = judged_dataset(tmp_path), tmp_path / "runs" / "study"
    (tmp_path / "study.toml").write_text('data = "data"\nbackend = "null"\nparam.effort = [1, 2, 3]')
    first, second, third = (one.name for one in read_study(tmp_path / "study.toml").configurations)
    with claimed(folder, read_study(tmp_path / "study.toml"), dataset):
        made = measured(tmp_path, dataset, goals=("ann_recall@10>=0.5",)).path.rename(folder / first)
        save_results(folder, {"failures": {second: "No space was left."}})
    written = report(folder.parent, worst=0)
    assert written.answer.startswith("The study is incomplete: it lacks 2 of 3 runs. test, asked")
    assert (written.valid, written.missing_runs) == (False, (folder / second, folder / third))
    page = written.path.read_text("utf-8")
    assert f"Not made yet: {third}." in page and f"Could not be made: {second}. No space was left." in page
    assert report(made, worst=0).valid


def test_runs_timed_across_different_boundaries_are_not_ranked_by_latency(tmp_path):
    dataset = line_dataset(tmp_path, queries=40)
    for goals in ((), ("ann_recall@10>=0.5",)):
        stream, run = (measured(tmp_path, dataset, goals=goals) for _ in range(2))
        setup = run.manifest.setup.model_copy(update={"transport": "unary"})
        unary = Run(run.path, run.manifest.model_copy(update={"setup": setup}))
        assert "lowest measured p99" in report([stream, run], tmp_path / "r.html", worst=0).answer
        assert "p99" not in report([stream, unary], tmp_path / "r.html", worst=0).answer


def test_a_folder_from_dims_gives_its_own_report(tmp_path):
    record = compare_dimensions(World.make().save(tmp_path / "data"), DimsSettings(dims=[2]), tmp_path / "dims")
    assert report(tmp_path / "dims").answer == record.conclusion
    with pytest.raises(BadInput, match="only --out and --export"):
        report(tmp_path / "dims", rescore=True)


def test_stored_scores_need_no_dataset(tmp_path):
    run = measured(tmp_path, judged_dataset(tmp_path))
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert "This section needs the dataset" in report(run).path.read_text("utf-8")
    assert "Title 9" in report(run, data=moved).path.read_text("utf-8")
    with pytest.raises(BadInput, match="--data"):
        report(run, rescore=True)


@pytest.mark.parametrize("stale", ["{", "[]", "of another log", "edited"])
def test_scores_that_do_not_fit_the_log_are_made_again(tmp_path, overloaded, stale):
    run = measured(tmp_path, judged_dataset(tmp_path), right=7)
    scores = {
        "of another log": (overloaded.path / "scores.json").read_text(),
        "edited": json.dumps(json.loads((run.path / "scores.json").read_text()) | {"measures": {}}),
    }
    (run.path / "scores.json").write_text(scores.get(stale, stale))
    assert "delivered 70%" in report(run, worst=0).answer


def test_the_scores_of_another_run_of_the_sweep_are_not_used(tmp_path):
    dataset = judged_dataset(tmp_path)
    low, high = (measured(tmp_path, dataset, right=right, params={"effort": str(right)}) for right in (7, 10))
    shutil.copy(high.path / "scores.json", low.path)
    assert "delivered 70%" in report(low, worst=0).answer


def test_a_copy_that_lacks_a_whole_trial_is_invalid_whatever_its_stored_scores_say(overloaded, tmp_path):
    copy = shutil.copytree(overloaded.path, tmp_path / "run", ignore=shutil.ignore_patterns("unloaded-1"))
    assert report(copy, worst=0).answer.startswith("This run is invalid")


@pytest.mark.parametrize(
    ("withheld", "opening"),
    [
        (3, "Of 3 runs, none has a recall to show."),
        (2, "Of 3 runs, only one has a recall to show: test effort=2"),
        (1, "All 2 runs with a recall to show deliver the same recall"),
    ],
)
def test_a_withheld_recall_is_not_ranked(tmp_path, withheld, opening):
    dataset = line_dataset(tmp_path, queries=40)
    runs = [score_run(measured(tmp_path, dataset, params={"effort": str(number)})) for number in range(3)]
    runs[:withheld] = [replace(run, measures={**run.measures, "ann_recall@10": Estimate()}) for run in runs[:withheld]]
    assert report(runs, tmp_path / "r.html", worst=0).answer.startswith(opening)


def test_a_measure_can_be_added(overloaded, tmp_path):
    assert "P@5" in report(overloaded, tmp_path / "r.html", measures=["p@5"], worst=0).path.read_text("utf-8")


def test_a_changed_log_is_refused(overloaded, tmp_path):
    shutil.copytree(overloaded.path, tmp_path / "run")
    next((tmp_path / "run" / "log").glob("load-1/0*.parquet")).unlink()
    with pytest.raises(BadInput, match="is missing"):
        report(tmp_path / "run")


def test_bad_input_is_refused_and_nothing_is_written(study, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    out = {"out": tmp_path / "r.html"}
    for runs, options, cause in [
        (study, {"out": notes}, "is not a report"),
        (study, {"out": tmp_path}, "is a folder"),
        (study, {"export": tmp_path, **out}, "already exists"),
        (study, {"detail": [tmp_path], **out}, "not one of the report's runs"),
        (study, {"worst": -1, **out}, "--worst"),
        (study / "data", out, "If it is a dataset"),
        (tmp_path, out, "holds no run"),
        (tmp_path / "absent", out, "is not a run folder"),
        ([], out, "at least one"),
    ]:
        with pytest.raises(BadInput, match=cause):
            report(runs, **options)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(notes, "mine")]
