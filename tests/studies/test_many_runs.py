"""Studies, tuning and replay against real adapters. They share a module so that they can share one generator."""

import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from recallbench.base.checked_json import read_checked, write_checked
from recallbench.base.errors import BadInput, RunFailed
from recallbench.base.progress import SILENT, Progress
from recallbench.records import Run
from recallbench.report import report
from recallbench.runner import Bench, Job, Measurement, RunSettings, Service
from recallbench.scoring import score_run
from recallbench.studies.builds import build_key
from recallbench.studies.candidates import candidates
from recallbench.studies.replay import replay
from recallbench.studies.study import run_study
from recallbench.studies.study_file import read_study
from recallbench.studies.study_folder import claimed
from recallbench.studies.tuning import tune
from recallbench.studies.versions import Versions
from tests.runner.fixtures import small_dataset
from tests.scoring.runs import make_run, request
from tests.studies.dial import DIAL, builds

pytestmark = pytest.mark.usefixtures("never_late")


@pytest.fixture(scope="module")
def bench():
    with Bench(RunSettings(backend="null"), SILENT) as started:
        yield started


@pytest.fixture
def data(tmp_path):
    return small_dataset(tmp_path / "data", rows=500)


@pytest.fixture
def study(data, tmp_path):
    def study(text):
        head = f'data = "data"\nwarmup = 0\ndeadline = "10s"\nbackend = "{DIAL}"\nbuild.log = "{tmp_path}/builds"\n'
        (tmp_path / "study.toml").write_text(head + text)
        return tmp_path / "study.toml"

    return study


@pytest.fixture
def tuned(bench, data, tmp_path):
    def tuned(*goals, load=None, **options):
        settings = RunSettings(**{"backend": DIAL, "warmup": 0, "deadline": "10s", "require": goals, **(load or {})})
        return tune(data, settings, tmp_path / "tune", bench=bench, **options)

    return tuned


class StopAfterOne(Progress):
    def say(self, message):
        if message.startswith("Finished"):
            raise KeyboardInterrupt


def test_a_build_serves_its_sweep_and_repeats_take_turns_across_builds(bench, study, tmp_path):
    text = 'repeats = 2\nobjectives = ["ann_recall@10", "memory"]\nbuild.bytes = [1, 2]\nparam.effort = [50, 100]'
    found = run_study(study(text), bench=bench)
    assert builds(tmp_path / "builds") == 2
    starts = [
        [trial.report.started_at for trial in Run.open(one.scores.path).trials("unloaded")] for one in found.points
    ]
    assert max(first for first, _ in starts) < min(second for _, second in starts)
    assert [point.on_frontier for point in found.points] == [False, True, False, False]
    assert found.to_json()["frontier"][0]["params"]["effort"] == "100"


def test_an_interrupted_study_resumes_and_a_changed_one_is_refused(bench, study, tmp_path):
    with pytest.raises(RunFailed, match="resumes"):
        run_study(study("param.effort = [20, 50]"), bench=bench, progress=StopAfterOne())
    [first] = (tmp_path / "runs" / "study").glob("01-*")
    made_at = Run.open(first).manifest.created_at
    # As a run that was killed leaves it.
    killed = shutil.copytree(first, first.with_name("02-dial-py-dial-effort-50"), ignore=lambda *_: ["scores.json"])
    with pytest.raises(BadInput, match=r"has changed.*param\.effort: 50 -> 60"):
        run_study(study("param.effort = [20, 60]"), bench=bench)
    found = run_study(study("# A comment\nparam.effort = [20, 50]"), bench=bench)
    assert (found.resumed, found.valid, found.points[1].scores.path) == (1, True, killed)
    assert found.points[0].scores.manifest.created_at == made_at
    assert found.points[1].scores.manifest.system.search_params["effort"] == "50"
    assert len(list((found.path / "abandoned").iterdir())) == 1
    assert run_study(tmp_path / "study.toml").resumed == builds(tmp_path / "builds") == 2
    points = run_study(study('objectives = ["ann_recall@5"]\nparam.effort = [20, 50]')).points
    assert [point.figures["ann_recall@5"].value for point in points] == pytest.approx([0.2, 0.5], abs=0.15)
    assert [point.on_frontier for point in points] == [False, True]


def test_a_study_mended_after_only_invalid_runs_keeps_none_of_them_among_its_own(data, study, tmp_path):
    folder, invalid = tmp_path / "out", make_run(tmp_path, data, [request(0, [3])], report={"interrupted": True})
    invalid.save_scores(score_run(invalid).to_json())
    with claimed(folder, before := read_study(study("rate = [9000, 8000]")), data):
        invalid.path.rename(folder / before.configurations[0].name)
    with claimed(folder, read_study(study("rate = [90, 80]")), data):
        assert [file.parent.parent.name for file in folder.rglob("manifest.json")] == ["abandoned"]


@pytest.mark.parametrize("file", ["study.json", "01-run/manifest.json"])
def test_a_later_release_s_study_is_refused_and_left_as_it_is(data, study, tmp_path, file):
    folder, plan = tmp_path / "out", read_study(study(""))
    with claimed(folder, plan, data):
        make_run(tmp_path, data, [request(0, [3])]).path.rename(folder / "01-run")
    (folder / file).write_text('{"format_version": 2}')
    with pytest.raises(BadInput, match="Upgrade recallbench"), claimed(folder, plan, data):
        pass
    assert (folder / "01-run").exists() and (folder / file).read_text() == '{"format_version": 2}'


def test_a_study_resumes_only_on_the_version_it_began_with_and_remakes_a_damaged_run(bench, study, monkeypatch):
    monkeypatch.setenv("DIAL_VERSION", "1.0")
    file = study("param.effort = [20, 50]")
    first, second = (point.scores.path for point in run_study(file, bench=bench).points)
    next(second.glob("log/unloaded-1/0*.parquet")).unlink()
    monkeypatch.setenv("DIAL_VERSION", "1.1")
    with pytest.raises(BadInput, match=r"is now version 1\.1, and the study's earlier runs measured 1\.0"):
        run_study(file, bench=bench)
    monkeypatch.setenv("DIAL_VERSION", "1.0")
    # Scores that cannot be trusted are made again from the log.
    (first / "scores.json").write_text('{"valid": false}')
    found = run_study(file, bench=bench)
    assert (found.resumed, found.valid, len(found.points)) == (1, True, 2)


def test_runs_with_writes_do_not_share_a_read_only_adapter():
    reading, faster = (RunSettings(backend="faiss:Flat", rate=rate) for rate in (10, 20))
    assert build_key(reading) == build_key(faster) != build_key(replace(reading, writes=5))


def test_versions_are_held_alike_across_a_library_s_indexes_and_not_across_servers():
    versions = Versions()
    for backend, connect, version in [("faiss:Flat", None, "1"), ("pgvector", "a", "2"), ("pgvector", "b", "3")]:
        versions.require_same(RunSettings(backend=backend, connect=connect), version)
    with pytest.raises(BadInput, match="faiss is now version 2"):
        versions.require_same(RunSettings(backend="faiss:HNSW32"), "2")


def test_a_bad_value_is_refused_before_any_build_and_a_failed_build_spares_the_rest(bench, study, tmp_path):
    with pytest.raises(BadInput, match="effort must be from 1 to 100"):
        run_study(study("param.effort = [50, 500]"), bench=bench)
    assert not (tmp_path / "builds").exists()
    found = run_study(study("build.fails = [true, false]\nparam.effort = [20, 50]"), bench=bench)
    assert (len(found.points), len(found.failures), found.valid, builds(tmp_path / "builds")) == (2, 2, False, 2)
    assert all("no space left" in reason for reason in found.failures.values())


def test_tune_chooses_the_cheapest_by_the_bound_and_uses_the_test_queries_once(tuned, data):
    sweeps = {"effort": [84, 100], "bytes": [2000, 1000]}
    found = tuned("ann_recall@10>=0.86", sweeps=sweeps, minimize="memory")
    recall = found.candidates[0].scores.measures["ann_recall@10"]
    assert recall.low < 0.86 < recall.value
    document = found.to_json()
    assert document["selected"] == {"backend": DIAL, "params": {"effort": "100"}, "build": {"bytes": "1000"}}
    assert (document["validation"]["split"], document["test"]["split"]) == ("validation", "test")
    assert (found.confirmed, data.test_uses(), found.probes) == (True, 1, ())
    assert report(found.path, worst=0).answer == found.answer


def test_tune_searches_for_the_effort_and_judges_it_under_load(tuned):
    found = tuned("ann_recall@10>=0.5", load={"rate": 400, "duration": "0.3s", "deadline": "10s"})
    assert found.confirmed and found.selected.scores.loaded
    assert 52 <= int(found.selected.settings.param["effort"]) <= 72
    assert len(found.candidates) == 1 and len(found.probes) <= 7


def test_an_effort_that_is_enough_unloaded_and_times_out_under_load_is_neither_chosen_nor_raised(tuned):
    load = {"rate": 3000, "duration": "0.2s", "deadline": "50ms", "param": {"sleep_ms": 0.7}}
    found = tuned("ann_recall@10>=0.85", load=load)
    first, *others = found.candidates
    assert first.scores.unloaded_measures["ann_recall@10"].low > 0.85 > first.scores.measures["ann_recall@10"].value
    assert found.selected is None
    assert all(int(other.settings.param["effort"]) < int(first.settings.param["effort"]) for other in others)


@pytest.fixture
def tune_command(command, bench, data, tmp_path, monkeypatch):
    monkeypatch.setattr("recallbench.studies.builds.Bench", lambda *_: nullcontext(bench))
    common = data.path, "--backend", DIAL, "--warmup", 0, "--deadline", "10s", "--out", tmp_path / "tune"
    return lambda *flags, code: command("tune", *common, *flags, code=code)


def test_when_none_qualifies_tune_says_why_ends_with_1_and_leaves_the_test_queries_alone(tune_command, data):
    found = json.loads(tune_command("--require", "ann_recall@10>=0.99", "--json", code=1))
    assert (found["selected"], found["test"], found["valid"], data.test_uses()) == (None, None, True, 0)
    assert all(
        words in found["answer"] for words in ("No configuration", "is dial.py:Dial effort=100", "too few queries")
    )


def test_a_rebuild_that_misses_fails_the_confirmation_and_ends_with_1(tune_command, data, tmp_path):
    data.note_test_use("earlier")
    system = "--param", "effort=100", "--build", f"log={tmp_path / 'builds'}", "--build", "spoilt_from=2"
    out = tune_command("--require", "ann_recall@10>=0.9", *system, "--rebuilds", 3, code=1)
    assert re.findall("0.9: (met|NOT met) ", out) == ["met", "NOT met"]
    assert "failed on rebuild 1" in out and "add-queries" in out and "used 1 other time." in out


def test_a_late_generator_ends_tune_with_3_and_is_no_reason_to_try_less_effort(tune_command, monkeypatch):
    monkeypatch.setattr("recallbench.scoring.validity.LATE_SHARE", -1)
    found = json.loads(tune_command("--require", "ann_recall@10>=0.5", "--json", code=3))
    assert (found["selected"], [one["valid"] for one in found["candidates"]]) == (None, [False])


@pytest.mark.parametrize(("late_bytes", "effort", "code"), [(500, 100, 3), (2000, 100, 0), (500, 50, 0)])
def test_tune_claims_the_cheapest_only_if_no_late_run_could_beat_it(
    tune_command, monkeypatch, late_bytes, effort, code
):
    def late_for_one(bench, service, job, path, scores):
        if (job.settings.build_params["bytes"], job.settings.search_params["effort"]) != (str(late_bytes), str(effort)):
            return scores
        with monkeypatch.context() as strict:
            strict.setattr("recallbench.scoring.validity.LATE_SHARE", -1)
            return score_run(path)

    monkeypatch.setattr("recallbench.studies.trials.until_valid", late_for_one)
    sweeps = "--sweep", f"bytes=1000,{late_bytes}", "--sweep", "effort=50,100"
    out = tune_command("--require", "ann_recall@10>=0.8", *sweeps, "--minimize", "memory", "--json", code=code)
    found = json.loads(out)
    assert found["confirmed"] and [one["valid"] for one in found["candidates"]].count(False) == 1
    assert ("is the cheapest" in found["answer"], "bytes=500 effort=100 may be" in found["answer"]) == (
        not code,
        bool(code),
    )


def test_tune_does_not_rank_memory_that_covers_different_things(tuned, data):
    sweeps = {"covers": ["files", "RAM"]}
    found = tuned("ann_recall@10>=0.9", load={"param": {"effort": 100}}, sweeps=sweeps, minimize="memory")
    assert (found.selected, found.confirmed, data.test_uses()) == (None, False, 0)
    assert sorted(one["build"]["covers"] for one in found.to_json()["unranked"]) == ["RAM", "files"]
    assert "cannot be ranked" in found.answer and [point.on_frontier for point in found.points] == [True, True]


def test_a_parameter_goes_to_the_backends_that_have_it(data):
    job = Job.prepare(data, RunSettings(backend=DIAL, build={"niter": 3}))
    found = candidates(job, [DIAL, "faiss:IVF8,Flat"], {"nprobe": [1, 2]})
    assert [[(one.build, one.param) for one in build] for build in found] == [
        [({}, {})],
        [({"niter": "3"}, {"nprobe": 1}), ({"niter": "3"}, {"nprobe": 2})],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sweeps": {"efort": [1]}}, "Did you mean 'effort'"), ({"minimize": "rate"}, "takes a cost")],
)
def test_tune_refuses_what_it_cannot_search(tuned, options, message):
    with pytest.raises(BadInput, match=message):
        tuned("ann_recall@10>=0.9", **options)


def measured(bench, data, out, **settings):
    job = Job.prepare(data, RunSettings(warmup=0, split="all", **settings))
    with Service(job, SILENT) as service:
        return Run.open(Measurement(bench, service, job, out).complete().path)


def requests_of(path):
    log = pa.Table.from_batches(Run.open(path).trials("load")[0].batches(["request_id", "due_ns", "query", "ids"]))
    return log.sort_by("request_id").drop_columns("request_id").to_pylist()


@pytest.mark.parametrize("traced", [False, True])
def test_a_replay_sends_the_same_requests_at_the_same_times(bench, data, tmp_path, traced):
    trace, random = tmp_path / "trace.csv", np.random.default_rng(0)
    trace.write_text("time,query_id\n" + "".join(f"{random.integers(20) / 70},{row % 9}\n" for row in range(40)))
    load = {"trace": trace, "speed": 3} if traced else {"rate": 300, "duration": "0.2s", "mix": "zipf", "seed": 7}
    system = {"backend": "faiss:IVF8,Flat", "param": {"nprobe": 2}, "build": {"niter": 3}}
    run = measured(bench, data, tmp_path / "run", **system, filter="price < 50", deadline="10s", **load)
    trace.unlink()
    found = replay(run.path, tmp_path / "again", bench=bench)
    assert found.changed.to_json() == {"workload": [], "system": [], "setup": []}
    assert requests_of(found.scores.path) == requests_of(run.path)


def test_a_replay_needs_an_intact_run_and_is_told_where_to_send_it(bench, data, tmp_path):
    run = measured(bench, data, tmp_path / "run", backend=DIAL, param={"effort": 70})
    with pytest.raises(BadInput, match="--backend"):
        replay(run.path, bench=bench)
    assert replay(run.path, tmp_path / "again", backend=DIAL, bench=bench).changed.system == ()
    manifest = read_checked(run.path / "manifest.json")
    manifest["setup"]["target"] = "127.0.0.1:1"
    write_checked(run.path / "manifest.json", manifest)
    with pytest.raises(BadInput, match="give --target"):
        replay(run.path, bench=bench)
    next(run.path.glob("log/unloaded-1/0*.parquet")).write_bytes(b"changed")
    with pytest.raises(BadInput, match="not as the run wrote it"):
        replay(run.path, backend=DIAL, bench=bench)
