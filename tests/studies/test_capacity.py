import json
import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.base.errors import BadInput
from recallbench.report import report
from recallbench.runner import RunSettings
from recallbench.studies.bracketing import Starved, Verdict, highest_rate
from recallbench.studies.capacity import capacity
from tests.runner.backends import backend
from tests.runner.fixtures import small_dataset


@given(limit=st.floats(100, 1e6), start=st.floats(1, 5_000))
def test_bracketing_ends_just_below_the_limit_on_a_confirmed_rate(limit, start):
    trials = []

    def attempt(rate, confirming):
        trials.append((rate, confirming))
        return Verdict.MET if rate <= limit else Verdict.MISSED

    rate = highest_rate(attempt, start=start, most=math.inf, precision=0.05, unloaded=400)
    assert limit / 1.05 <= rate <= limit
    assert trials[-1] == (rate, True)
    assert len(trials) <= 27


def test_a_rate_that_passes_once_and_fails_its_repeats_is_not_the_answer():
    def attempt(rate, confirming):
        return Verdict.MET if rate <= (800 if confirming else 1000) else Verdict.MISSED

    assert 600 < highest_rate(attempt, start=100, most=math.inf, precision=0.05, unloaded=400) <= 800


def test_no_rate_above_the_cap_is_offered():
    offered = []
    assert (
        highest_rate(
            lambda rate, _: offered.append(rate) or Verdict.MET, start=70, most=500, precision=0.05, unloaded=400
        )
        == 500
    )
    assert max(offered) == 500


@pytest.mark.parametrize("verdict", [Verdict.UNPROVEN, Verdict.MISSED])
def test_a_goal_that_is_never_shown_gives_no_rate(verdict):
    assert highest_rate(lambda *_: verdict, start=100, most=1000, precision=0.05, unloaded=400) is None


def test_a_generator_that_is_late_only_at_high_rates_still_gives_a_bound():
    def attempt(rate, _):
        return Verdict.MET if rate <= 300 else Verdict.GENERATOR

    assert 300 / 1.05 <= highest_rate(attempt, start=10_000, most=math.inf, precision=0.05, unloaded=400) <= 300


@pytest.mark.parametrize("quiet_trials", range(9))
def test_the_search_ends_three_trials_after_the_machine_gets_busy(quiet_trials):
    rates = []

    def attempt(rate, _):
        rates.append(rate)
        return Verdict.GENERATOR if len(rates) > quiet_trials else Verdict.MET if rate <= 1000 else Verdict.MISSED

    with pytest.raises(Starved):
        highest_rate(attempt, start=200, most=math.inf, precision=0.05, unloaded=400)
    assert len(rates) == quiet_trials + 3
    assert rates[-1] <= 50


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return small_dataset(tmp_path_factory.mktemp("capacity") / "data", queries=100)


@pytest.mark.alone
def test_a_service_that_takes_twenty_milliseconds_has_a_capacity_near_fifty(command, data, tmp_path):
    service = "--backend", backend("Slow"), "--param", "ms=20", "--out", tmp_path / "out"
    load = "--rate", 35, "--arrivals", "constant", "--duration", "1.5s", "--warmup", 0, "--deadline", "2s"
    goal = "--require", "p50<=200ms", "--precision", 0.3, "--repeats", 2
    found = json.loads(command("capacity", data.path, *service, *load, *goal, "--json"))
    assert 25 <= found["rate"] <= 50
    assert found["limited_by"] == "service"
    assert found["trials"][-1]["confirming"] and found["trials"][-1]["met"]
    assert any(not trial["met"] and trial["rate"] > found["rate"] for trial in found["trials"])
    assert " sustains " in report(tmp_path / "out", worst=0).answer


def test_a_quality_goal_that_fails_unloaded_needs_no_load_even_if_the_generator_was_late(data, tmp_path, monkeypatch):
    monkeypatch.setattr("recallbench.scoring.validity.LATE_SHARE", -1)
    found = capacity(data, RunSettings(backend="null", warmup=0, require=["ann_recall@10>=0.5"]), tmp_path / "out")
    assert (found.rate, found.trials) == (None, ())
    assert "Even unloaded" in found.reason


def test_a_starved_machine_is_named_and_the_service_is_not_blamed(command, data, tmp_path, monkeypatch):
    monkeypatch.setattr("recallbench.scoring.validity.LATE_SHARE", -1)
    load = "--rate", 80, "--arrivals", "constant", "--duration", "0.2s", "--warmup", 0, "--require", "p50<=1s"
    shown = command("capacity", data.path, "--backend", "null", *load, "--out", tmp_path / "out", code=3)
    found = json.loads((tmp_path / "out" / "capacity.json").read_text())
    assert (found["rate"], found["limited_by"], len(found["trials"])) == (None, "generator", 3)
    assert "The capacity is unknown" in shown
    assert "The machine is too busy to measure on. The generator fell behind twice at 80/s" in shown


def test_a_goal_that_load_cannot_break_is_refused(data):
    with pytest.raises(BadInput, match="a goal that load can break"):
        capacity(data, RunSettings(backend="null", require=["memory<=1GB"]))


@pytest.mark.parametrize("verdict", [Verdict.MISSED, Verdict.GENERATOR])
def test_no_rate_is_tried_that_is_too_low_to_fill_a_batch(verdict):
    rates = []
    with suppress(Starved):
        highest_rate(
            lambda rate, _: rates.append(rate) or verdict,
            start=8000,
            most=9000,
            precision=0.05,
            unloaded=400,
            least=1981,
        )
    assert min(rates) == 1981


def test_a_light_trial_fills_its_batches_and_lasts_long_enough_to_be_scored(data, tmp_path, monkeypatch):
    monkeypatch.setattr("recallbench.scoring.validity.LATE_SHARE", -1)
    load = {"rate": 80, "batch": 12, "deadline": "0.5s", "arrivals": "constant", "duration": "0.2s", "warmup": 0}
    found = capacity(data, RunSettings(backend="null", require=["p50<=1s"], **load), tmp_path / "out")
    assert (found.rate, found.limited_by, [trial.rate for trial in found.trials]) == (None, "generator", [80, 80, 23])
    assert found.trials[-1].scores.requests.scheduled >= 11
