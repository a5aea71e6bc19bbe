"""Answers that come from other tools, and answers that go to them."""

import ir_measures
import pyarrow as pa
import pytest

from recallbench.base.errors import BadInput
from recallbench.data import read_results
from recallbench.loadgen import Load
from recallbench.scoring import export_trec, score_results, score_run
from tests.scoring.runs import judgment_table, line_dataset, make_run, request, timeout

JUDGMENTS = [(query, document, grade) for query in range(4) for document, grade in ((0, 1), (2, 2), (9, 1), (77, 1))]


@pytest.fixture
def dataset(tmp_path):
    return line_dataset(
        tmp_path, queries=4, judgments=JUDGMENTS, query_columns={"split": ["validation"] * 3 + ["test"]}
    )


def results(lists, **columns):
    return pa.table({"query_id": list(lists), "ids": list(lists.values()), **columns})


def test_ids_are_read_as_the_datasets_type_and_an_absent_query_scores_zero(dataset):
    table = results(
        {"0": ["0", "1"], "1": ["0", "01"], "2": ["0", "1"], "9": ["0"]}, status=["ok", None, "timeout", "ok"]
    )
    scores = score_results(table, dataset=dataset)
    assert (scores.k, scores.measures["ann_recall@2"].value, scores.faults["unknown"]) == (2, 1.5 / 4, 1)
    assert (scores.requests.ok, scores.requests.timeout, scores.requests.lost, scores.valid) == (2, 1, 1, True)
    assert [finding.check for finding in scores.notes] == ["unknown_ids", "absent_queries", "other_queries"]
    assert scores.to_json()["latency_ms"]["p99"]["value"] is None


def test_test_queries_are_noted_in_the_ledger(dataset):
    table = results({0: [0], 3: [0]})
    assert score_results(table, dataset=str(dataset.path), split="validation").test_uses is None
    assert score_results(table, dataset=dataset).test_uses == dataset.test_uses() == 1


def test_given_judgments_replace_the_datasets(dataset):
    scores = score_results(results({0: [5], 1: [0]}), dataset=dataset, judgments=judgment_table([("0", "5", 1)]))
    assert (scores.measures["R@1"].value, scores.exact_measures["R@1"].value, scores.queries.judged) == (1, 0, 1)


def test_without_a_dataset_only_duplicates_can_be_checked():
    judgments = judgment_table([("a", "x", 1), ("a", "y", 1), ("b", "x", 1)])
    scores = score_results(results({"a": ["x", "x", "-1", "y"]}), judgments=judgments, k=3, measures=["AP"])
    assert scores.measures["AP"].value == pytest.approx((1 + 2 / 3) / 2 / 2)
    assert {fault: count for fault, count in scores.faults.items() if count is not None} == {"duplicate": 1}


def test_text_ids_that_differ_anywhere_are_different_documents():
    names = [
        "",
        "\0",
        *(f"{'a' * before}{letter}{'a' * after}" for before in range(18) for after in range(18) for letter in "bé"),
    ]
    scores = score_results(results({"q": names}), judgments=judgment_table([("q", name, 1) for name in names[::2]]))
    assert (scores.faults["duplicate"], scores.measures[f"Judged@{len(names)}"].value) == (0, 0.5)


@pytest.mark.parametrize(
    ("lists", "options", "message"),
    [
        ({"0": ["doc0"]}, {}, "No id in the results is in the dataset"),
        ({"q0": ["0"]}, {}, "answer none of"),
        ({"3": ["0"]}, {"split": "validation"}, "validation queries"),
        ({"0": ["0"]}, {"measures": ["nDCG@10"]}, "k is 1"),
        ({"0": ["0"]}, {"k": 0}, "k must be"),
        ({"0": []}, {}, "Give -k"),
        ({"0": ["0"]}, {"judgments": judgment_table([("x", "0", 1)])}, "judgments name none"),
        ({"0": ["0"]}, {"dataset": None}, "nothing to score"),
        (
            {"0": ["0"]},
            {"dataset": None, "judgments": judgment_table(JUDGMENTS), "measures": ["nn_found@1"]},
            "a dataset",
        ),
    ],
)
def test_what_does_not_fit_is_refused(dataset, lists, options, message):
    with pytest.raises(BadInput, match=message):
        score_results(results(lists), **{"dataset": dataset, **options})


@pytest.mark.parametrize("stage", ["exact", "unloaded", "delivered"])
def test_an_exported_run_scores_the_same_elsewhere(tmp_path, dataset, stage):
    log = [request(0, [2, 2, 0]), request(1, [77, 9, 1]), timeout(2), request(3, [1, -1, 0, 5, 2])]
    run = make_run(
        tmp_path, dataset, log, k=3, load=Load(rate=1, duration_s=1), unloaded=[request(n, [9, 2]) for n in range(4)]
    )
    expected = score_run(run).per_query.estimate("nDCG@3", stage).value
    assert export_trec(run, tmp_path / "out.trec", stage) == (3 if stage == "delivered" else 4)
    qrels = [ir_measures.Qrel(str(query), str(document), grade) for query, document, grade in JUDGMENTS]
    found = ir_measures.calc_aggregate(
        [ir_measures.nDCG @ 3], qrels, ir_measures.read_trec_run(str(tmp_path / "out.trec"))
    )
    assert found[ir_measures.nDCG @ 3] == pytest.approx(expected)
    assert score_results(read_results(tmp_path / "out.trec"), dataset=dataset, k=3).measures[
        "nDCG@3"
    ].value == pytest.approx(expected)


def test_a_query_is_exported_by_its_first_request_not_its_quickest(tmp_path, dataset):
    log = [request(0, [0], request_id=1), timeout(0, request_id=0)]
    assert export_trec(make_run(tmp_path, dataset, log, load=Load(rate=1, duration_s=1)), tmp_path / "out.trec") == 0


def test_an_id_with_a_space_is_refused_and_nothing_is_written(tmp_path):
    dataset = line_dataset(tmp_path, 2, corpus={"id": ["a b", "c"]})
    with pytest.raises(BadInput, match="'a b'"):
        export_trec(make_run(tmp_path, dataset, [request(0, ["a b"])]), tmp_path / "out.trec")
    assert not (tmp_path / "out.trec").exists()


def test_queries_with_no_answer_and_no_judgment_that_could_match_score_zero(monkeypatch):
    monkeypatch.setattr("recallbench.scoring.batches._threads", lambda: 2)
    judged = judgment_table([*((query, "x", 1) for query in range(7)), *((7, str(id), 1) for id in range(50))])
    scores = score_results(results(dict(enumerate([[]] * 7 + [[1, 2]]))), judgments=judged, measures=["P@2"])
    assert scores.measures["P@2"].value == 1 / 8
