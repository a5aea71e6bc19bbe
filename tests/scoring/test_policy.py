"""Who counts, and with what weight."""

import json

import numpy as np
import pytest

from recallbench.base.errors import BadInput, RunFailed
from recallbench.loadgen import Load, Outcome
from recallbench.scoring import score_run
from recallbench.studies.pairing import Pairing
from tests.scoring.runs import line_dataset, make_run, request, start_run, timeout, write_trial

TEN = list(range(10))
LOAD = Load(rate=1000, duration_s=1)


def three_stages(scores, name):
    return [stage[name].value for stage in (scores.exact_measures, scores.unloaded_measures, scores.measures)]


@pytest.mark.parametrize("outcome", [Outcome.TIMEOUT, Outcome.ERROR, Outcome.DROPPED, Outcome.LOST])
def test_a_failure_scores_zero_whatever_it_carries(tmp_path, outcome):
    dataset = line_dataset(tmp_path, queries=2, judgments=[(0, 0, 1), (1, 0, 1)])
    scores = score_run(make_run(tmp_path, dataset, [request(0, TEN), request(1, TEN, outcome, error="no")]))
    assert [scores.measures[name].value for name in ("ann_recall@10", "nn_found@10", "nDCG@10")] == [0.5] * 3
    assert scores.requests.to_json()[outcome.name.lower()] == 1
    assert scores.losses[outcome.name.lower()] == 0.5
    assert (scores.errors, scores.faults["short"]) == ({"no": 1}, 0)


def test_the_deadline_runs_from_when_a_request_was_due(tmp_path):
    log = [request(0, TEN, latency_ms=100), request(0, TEN, latency_ms=101, lag_ms=100)]
    unloaded = [request(0, TEN, latency_ms=500)]
    scores = score_run(make_run(tmp_path, line_dataset(tmp_path), log, load=LOAD, unloaded=unloaded, deadline_s=0.1))
    assert (scores.requests.ok, scores.requests.timeout) == (1, 1)
    assert (scores.measures["ann_recall@10"].value, scores.unloaded_measures["ann_recall@10"].value) == (0.5, 1)


def test_under_load_all_three_stages_weigh_each_request_equally(tmp_path):
    judgments = [(0, 0, 1), (1, 29, 1), (2, 0, 1), (3, 0, 1)]
    dataset = line_dataset(tmp_path, queries=4, judgments=judgments, query_columns={"weight": [1, 1, 50, 50]})
    log = [request(0, TEN)] * 3 + [timeout(0)] * 3 + [request(1, TEN)] * 3 + [timeout(2)]
    unloaded = [request(0, TEN), request(1, TEN), request(2, TEN[1:]), timeout(3)]
    scores = score_run(make_run(tmp_path, dataset, log, load=LOAD, unloaded=unloaded))
    assert three_stages(scores, "R@10") == pytest.approx([0.7, 0.6, 0.3])
    assert (scores.queries.scored, scores.queries.not_asked, scores.queries.distinct) == (3, 1, 3)
    assert scores.queries.reuse == pytest.approx(10 / 3)


def test_unloaded_each_query_counts_by_its_weight(tmp_path):
    dataset = line_dataset(tmp_path, queries=3, query_columns={"weight": [3, 0.5, 0.5]})
    scores = score_run(make_run(tmp_path, dataset, [request(0, TEN), timeout(1), timeout(2)]))
    assert scores.measures["ann_recall@10"].value == scores.unloaded_measures["ann_recall@10"].value == 0.75


@pytest.mark.parametrize(("load", "times"), [(None, 1), (LOAD, 40)])
def test_a_query_with_no_vector_scores_zero_at_its_share_of_the_split(tmp_path, load, times):
    judgments = [(query, 0, 1) for query in range(4)]
    dataset = line_dataset(tmp_path, vectors=[[0, 0], [0, 0.1], [0, 0.2], None], judgments=judgments)
    log = [request(0, TEN), request(1, TEN), request(2, TEN)]
    scores = score_run(make_run(tmp_path, dataset, log[:2] * times if load else log, load=load, unloaded=load and log))
    assert three_stages(scores, "nDCG@10") == pytest.approx([0.75] * 3)
    assert scores.measures["ann_recall@10"].value == 1
    assert (scores.queries.no_vector, scores.queries.coverage) == (1, 0.75)


def test_an_empty_population_is_counted_apart_with_its_faults_and_failures(tmp_path):
    filters = {"filter": [None, "id < 0", "id < 0", "id < 0"]}
    dataset = line_dataset(tmp_path, queries=4, query_columns=filters)
    scores = score_run(make_run(tmp_path, dataset, [request(0, TEN[:5]), request(1, []), request(2, [4]), timeout(3)]))
    assert scores.measures["ann_recall@10"].value == 0.5
    assert (scores.queries.scored, scores.queries.empty_population) == (1, 3)
    assert (scores.faults["ineligible"], scores.faults["short"], scores.requests.timeout) == (1, 1, 1)
    assert scores.timing.latency_ms["max"].failed


def test_nothing_to_score_is_an_error(tmp_path):
    dataset = line_dataset(tmp_path, query_columns={"filter": ["id < 0"]})
    with pytest.raises(BadInput, match="Nothing can be scored"):
        score_run(make_run(tmp_path, dataset, [request(0, [])]))
    with pytest.raises(RunFailed, match="no logged request"):
        score_run(start_run(tmp_path, dataset, {"unloaded": 1}))


def test_judged_documents_are_expected_unless_the_query_rules_them_out(tmp_path):
    # Of 0, 1, 20, 98 and 99, the exclusions rule out 1 and 99, the filter rules out 20, and 98 has no vector.
    columns = {"filter": ["id < 15"], "exclude": [[1, 99]]}
    dataset = line_dataset(tmp_path, query_columns=columns, judgments=[(0, doc, 1) for doc in (0, 1, 20, 98, 99)])
    scores = score_run(make_run(tmp_path, dataset, [request(0, [0, 1, 20, 98, 99])]))
    assert scores.measures["R@10"].value == scores.exact_measures["R@10"].value == 0.5


@pytest.mark.parametrize(
    ("stored", "returned", "stale", "recall"),
    [(2, None, None, 1), (2, [], None, 1), (2, [2] * 10, 0, 1), (2, [2] * 3, 10, 0), (None, [7] * 10, None, 1)],
)
def test_staleness_is_null_where_it_cannot_be_checked(tmp_path, stored, returned, stale, recall):
    dataset = line_dataset(tmp_path, corpus=stored and {"version": [stored] * 30})
    scores = score_run(make_run(tmp_path, dataset, [request(0, TEN, versions=returned)]))
    assert (scores.faults["stale"], scores.measures["ann_recall@10"].value) == (stale, recall)


def test_minus_one_is_a_document_if_the_corpus_has_it(tmp_path):
    dataset = line_dataset(tmp_path, corpus={"id": [str(number) for number in range(-1, 29)]})
    scores = score_run(make_run(tmp_path, dataset, [request(0, [str(number) for number in range(-1, 9)])]))
    assert scores.measures["ann_recall@10"].value == 1


def test_many_unknown_ids_come_first_and_give_a_range(tmp_path):
    dataset = line_dataset(tmp_path)
    scores = score_run(make_run(tmp_path, dataset, [request(0, [*TEN[:6], 20, 100, 101, 102])]))
    assert (scores.unknown_ids.as_misses, scores.unknown_ids.as_hits) == pytest.approx((0.6, 0.9))
    assert "another corpus" in scores.to_json()["notes"][0]
    assert (scores.losses["unknown"], scores.losses["approximation"]) == pytest.approx((0.3, 0.1))
    few = score_run(make_run(tmp_path, dataset, [request(0, TEN)] * 10 + [request(0, [*TEN[:9], 100])], load=LOAD))
    assert (few.unknown_ids, few.faults["unknown"]) == (None, 1)


def test_replays_and_queries_of_one_group_add_no_certainty(tmp_path):
    def lower_bound(name, times, **columns):
        dataset = line_dataset(tmp_path / name, queries=50, query_columns=columns)
        log = [request(query, TEN) for query in range(50)]
        return (
            score_run(make_run(tmp_path, dataset, log * times, load=LOAD, unloaded=log)).measures["ann_recall@10"].low
        )

    assert lower_bound("once", 1) == lower_bound("replayed", 20) == pytest.approx(0.93, abs=0.005)
    assert lower_bound("grouped", 1, group=[query // 10 for query in range(50)]) < 0.5


def test_a_stall_widens_the_interval_and_shows_in_the_timeline(tmp_path):
    dataset = line_dataset(tmp_path, queries=200)
    unloaded = [request(query, TEN[: 5 + query % 6]) for query in range(200)]

    def scored(failed):
        log = [timeout(number % 200) if failed(number) else unloaded[number % 200] for number in range(2000)]
        return score_run(make_run(tmp_path, dataset, log, load=LOAD, unloaded=unloaded))

    steady, spread, stalled = scored(lambda n: False), scored(lambda n: n % 11 == 0), scored(lambda n: 400 <= n < 600)
    assert steady.measures["ann_recall@10"].low == pytest.approx(steady.unloaded_measures["ann_recall@10"].low)
    assert stalled.measures["ann_recall@10"].low < spread.measures["ann_recall@10"].low - 0.1
    assert stalled.measures["ann_recall@10"].approximate
    (timeline,) = stalled.timelines
    frozen = [step for step, rate in enumerate(timeline.timeout_rate) if rate]
    assert (frozen, timeline.step_s, set(timeline.offered_rate)) == (list(range(20, 30)), 0.02, {1000})
    assert (timeline.p99_ms[20], timeline.p99_ms[19], timeline.measures["ann_recall@10"][20]) == (None, 1, 0)


def test_every_repeat_is_reported_and_counts(tmp_path):
    run = start_run(tmp_path, line_dataset(tmp_path), {"load": 3, "unloaded": 1}, load=LOAD)
    for number, failures in enumerate([0, 10, 50]):
        write_trial(run, "load", number, [timeout(0)] * failures + [request(0, TEN)] * (100 - failures))
    write_trial(run, "unloaded", 0, [request(0, TEN)])
    scores = score_run(run)
    assert [repeat.measures["ann_recall@10"].value for repeat in scores.repeats] == [1, 0.9, 0.5]
    assert (scores.measures["ann_recall@10"].value, scores.requests.scheduled, len(scores.timelines)) == (0.8, 300, 3)


def test_the_json_has_the_documented_keys(tmp_path):
    dataset = line_dataset(tmp_path, judgments=[(0, 0, 1)])
    document = json.loads(json.dumps(score_run(make_run(tmp_path, dataset, [timeout(0)])).to_json(), allow_nan=False))
    expected = {
        "requests": "scheduled ok timeout error dropped lost",
        "queries": "total scored empty_population no_vector not_asked",
        "writes": "scheduled ok",
        "measures": "ann_recall@10 ann_recall_ties@10 nn_found@10 nDCG@10 Judged@10",
        "unloaded_measures": "ann_recall@10 nDCG@10",
        "exact_measures": "nDCG@10 Judged@10",
        "faults": "unknown deleted stale ineligible duplicate short",
        "latency_ms": "p50 p90 p99 p99.9 max mean",
        "send_lag_ms": "p50 p99",
        "rate": "offered answered",
    }
    for section, keys in expected.items():
        assert set(keys.split()) <= set(document[section]), section
    assert (document["valid"], document["problems"]) == (True, [])
    assert {figure["value"] for figure in document["latency_ms"].values()} == {None}


@pytest.mark.parametrize(
    ("mix", "columns", "low"),
    [("shuffled", {}, 0.93), ("weighted", {}, 0.87), ("shuffled", {"group": ["a", *map(str, range(49)), "a"]}, 0.87)],
)
def test_a_query_asked_twice_widens_the_interval_unless_chance_chose_it(tmp_path, mix, columns, low):
    dataset = line_dataset(tmp_path, queries=51, query_columns=columns)
    log = [request(query, list(range(10))) for query in [*range(51), 7]]
    scores = score_run(make_run(tmp_path, dataset, log, load=Load(rate=1000, duration_s=0.052, mix=mix)))
    assert round(scores.measures["ann_recall@10"].low, 2) == low


@pytest.mark.parametrize(("other_mix", "narrower"), [("shuffled", True), ("weighted", False)])
def test_only_whole_shuffled_runs_are_spared_the_width_that_a_repeat_adds(tmp_path, other_mix, narrower):
    dataset = line_dataset(tmp_path, queries=51)
    log = [request(query, list(range(10))) for query in [*range(51), 7]]
    a, b, wide = (
        score_run(make_run(tmp_path, dataset, log, load=Load(rate=1000, duration_s=0.052, mix=mix)))
        for mix in ("shuffled", other_mix, "weighted")
    )
    measure, a_slice = "ann_recall@10", np.arange(40)
    paired, widely = Pairing(a, b, measure), Pairing(wide, wide, measure)
    assert (paired.difference().low > widely.difference().low) == narrower
    assert paired.difference(rows=a_slice) == widely.difference(rows=a_slice)
    assert a.per_query.estimate(measure, rows=a_slice) == wide.per_query.estimate(measure, rows=a_slice)
