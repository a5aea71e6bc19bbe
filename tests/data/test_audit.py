from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from recallbench.data import TENANT_COLUMN, UNIFORM_COLUMN, create_dataset, ids, scratch, vector_file
from recallbench.filters import evaluate, parse_filter
from tests.data.samples import QUERIES, VECTORS, column, findings, query_column, query_table, refused, table


def spoilt(row, value):
    vectors = VECTORS.astype(np.float64)
    vectors[row, 1] = value
    return vectors


def judged(*rows):
    return pa.table(dict(zip(("query_id", "doc_id", "grade"), zip(*rows, strict=True), strict=True)))


REFUSALS = {
    "corpus, row 7: the vector holds NaN": {"corpus": spoilt(7, np.nan)},
    "corpus, row 3: the vector holds NaN, null or infinity": {"corpus": spoilt(3, 1e300)},
    "row 2: the vector is too long": {"corpus": spoilt(2, 1e30)},
    "row 1: the vector holds NaN, null": {"corpus": pa.table({"vector": [[1, 2], [3, None]]})},
    "row 1: the vector is empty": {"corpus": pa.table({"vector": [[1.0], None]})},
    "row 1: the vector has 1 dimensions": {"corpus": pa.table({"vector": [[1, 2], [3]]})},
    "queries, row 0: the vector has 3 dimensions": {"queries": QUERIES[:, :3]},
    "training, row 0: the vector has 3 dimensions": {"training": QUERIES[:, :3]},
    "must be from 1 to 65,536": {"corpus": np.zeros((1, 65_537))},
    "The corpus has no rows": {"corpus": VECTORS[:0]},
    "row 2: id 5 repeats corpus, row 0": {"corpus": table(id=[5, 6, 5, 6])},
    "row 1: id 'a' repeats": {"corpus": table(id=["a", "a"], doc_id=[1, 2])},
    "row 2: id 1 repeats": {"corpus": table(id=[1, 1, 1], version=[1, 2, 2])},
    "row 1: id is empty": {"corpus": table(id=["a", ""])},
    "row 1: id is the floating-point number": {"corpus": table(id=[1.0, 2.0**53])},
    "row 1: version is 'v2', which is not a whole number": {"corpus": table(version=["1", "v2"])},
    "row 0: available_at is '1700000000', which is not a time": {"corpus": table(available_at=[1_700_000_000])},
    "row 1: query id 1 repeats": {"queries": query_table(id=[1, 1])},
    "row 1: weight is -1": {"queries": query_table(weight=[1, -1])},
    "row 0: split is 'tset'": {"queries": query_table(split=["tset"])},
    "queries, row 1: .*Unknown column 'price'": {"queries": query_table(filter=["id < 3", "price < 3"])},
    "No query has a vector": {"queries": pa.table({"id": [1], "vector": [None]})},
    "have grade 2, but judgments, row 0 gives them 1": {"judgments": judged((0, 1, 1), (0, 1, 2))},
    "grade is '0.5'": {"judgments": judged((0, 1, 0.5))},
    "No judgment names a query.*--query-ids": {"judgments": judged(("q1", 1, 1))},
    "No judgment names a document.*--corpus-ids": {"judgments": judged((1, "d1", 1))},
    "could name its column 'itemId'.*--column corpus.id=itemId": {
        "corpus": table(itemId=[1, 2, 3]),
        "judgments": judged((0, 1, 1)),
    },
    "could name its column 'topic_id'": {"queries": query_table(topic_id=[1, 0]), "judgments": judged((0, 1, 1))},
    "Every training vector is a query": {"training": QUERIES},
    "Give --metric": {"metric": None},
    "Did you mean 'cosine'": {"metric": "cosin"},
    "There are no queries. Give": {"queries": None},
    "would leave none": {"queries": None, "hold_out": 12},
    "but queries were given": {"hold_out": 2},
    "no query has such an id": {"queries": query_table(id=["x"]), "exclude_self": True},
    "--criterion describes judgments": {"criterion": "clicked"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_would_make_a_number_wrong_is_refused_and_leaves_nothing(create, tmp_path, message):
    with refused(message):
        create(**REFUSALS[message])
    assert not list(tmp_path.iterdir())


def test_an_existing_dataset_is_never_replaced(create):
    with refused("already exists"):
        create_dataset(create().path, corpus=VECTORS, queries=QUERIES, metric="l2")


def test_a_row_repeated_902_times_is_reported_however_the_work_is_shared(create, monkeypatch):
    monkeypatch.setattr(scratch, "ROWS_AT_ONCE", 100)
    corpus = np.concatenate([VECTORS, np.tile(VECTORS[3], (901, 1)), VECTORS[:2], np.zeros((1, 4))])
    dataset = create(corpus=corpus, metric="cosine")
    assert findings(dataset) == {"repeated_vectors": 903, "zero_vectors": 1}
    assert "has 902" in dataset.manifest.findings[-1].message


def test_vectors_that_differ_only_in_signs_are_not_repeats(create):
    signs = (np.arange(4096)[:, None] >> np.arange(12) & 1) * 2.0 - 1
    assert findings(create(corpus=signs, queries=np.eye(12))) == {}
    # Enough rows that fingerprints which kept only 33 bits of the signs would show about ten false repeats.
    many = np.random.default_rng(0).choice(np.float32([-1, 1]), (400_000, 64))
    assert len(np.unique(np.packbits(many > 0).view(np.uint64))) == len(many)
    assert findings(create(corpus=many, queries=np.eye(12, 64))) == {}


@pytest.mark.parametrize("seed", range(12))
def test_equal_rows_are_those_that_a_set_of_tuples_finds(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(scratch, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(vector_file, "BATCH_BYTES", 1_000)
    random = np.random.default_rng(seed)
    # Mostly zeros, so that many unequal rows agree in any few columns.
    pool = random.choice(np.float32([0, 1, -1]), (60, [1, 3, 17, 40][seed % 4]), p=[0.9, 0.05, 0.05])
    ours, theirs = pool[random.integers(40, size=90)], pool[random.integers(20, 60, size=seed + 1)]
    files = []
    for name, vectors in (("ours", ours), ("theirs", theirs)):
        with vector_file.vector_writer(tmp_path / name) as writer:
            writer.write(vectors)
            files.append(writer.finish())
    counts, wanted = Counter(map(tuple, ours)), set(map(tuple, theirs))
    held = [tuple(row) in counts for row in theirs]
    assert files[0].repeats() == (len(ours) - len(counts), max(counts.values()))
    assert files[0].count_held(files[1]) == sum(held)
    rows, found = files[0].matches(theirs)
    assert rows.tolist() == [number for number, row in enumerate(ours) if tuple(row) in wanted]
    assert found.tolist() == held
    assert [len(part) for part in files[0].matches(theirs[:0])] == [0, 0]


def test_overlaps_are_counted_and_queries_are_kept_out_of_training(create):
    vectors = np.stack([VECTORS[0], QUERIES[1], QUERIES[1], QUERIES[2]])
    queries = table(source=vectors, split=["dev", "dev", "test", "test"], group=["u", "v", "w", "u"])
    dataset = create(queries=queries, training=np.stack([QUERIES[2], VECTORS[5], QUERIES[0]]))
    assert np.array_equal(dataset.training, [VECTORS[5], QUERIES[0]])
    codes = "queries_in_corpus repeated_queries validation_in_test groups_across_splits queries_in_training"
    assert findings(dataset) == dict.fromkeys([*codes.split(), "training_in_corpus", "row_number_query_ids"], 1)


def test_judged_documents_without_a_vector_stay_and_unknown_queries_go(create):
    dataset = create(judgments=judged((1, "3", 2), (1, "003", 1), (9, "3", 1), (0, "4", -1), (0, "4", -1)))
    assert dataset.judgments.to_pydict() == {"query_id": [0, 1, 1], "doc_id": ["4", "003", "3"], "grade": [-1, 1, 2]}
    assert dataset.documents.ordinals(dataset.judgments["doc_id"]).tolist() == [4, -1, 3]
    expected = {"repeated_judgments": 1, "unknown_judged_queries": 1, "unknown_judged_documents": 1}
    assert findings(dataset) == expected | {"unjudged_queries": 2}


def test_a_query_without_a_vector_stays_in_the_list(create):
    dataset = create(queries=pa.table({"id": [1, 2, 3], "vector": [None, [1, 2, 3, 4], []]}))
    assert dataset.queries("all").has_vector.tolist() == [False, True, False]
    assert findings(dataset)["queries_without_vector"] == 2


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["7", "-8"], [7, -8]),
        (["007", "8"], ["007", "8"]),
        (["1e3", "NA"], ["1e3", "NA"]),
        ([3.0, 4.0], [3, 4]),
        (pa.array([2**63, 1], pa.uint64()), [str(2**63), "1"]),
        (pa.array(["b", "a"]).dictionary_encode(), ["b", "a"]),
        ([-1, 0], ["-1", "0"]),
    ],
)
def test_ids_keep_their_spelling(create, given, stored):
    assert column(create(corpus=table(id=given)), "id") == stored


def test_attributes_take_the_types_that_filters_know(create):
    columns = {
        "small": (pa.array([1, None], pa.int8()), [1, None]),
        "single": (pa.array([0.1, np.nan], pa.float32()), [0.1, None]),
        "money": ([Decimal("19.99"), None], [19.99, None]),
        "day": ([date(2024, 3, 1), None], [datetime(2024, 3, 1, tzinfo=UTC), None]),
        "zoned": (pa.array([0, None], pa.timestamp("ns", "Asia/Tokyo")), [datetime(1970, 1, 1, tzinfo=UTC), None]),
        "code": (pa.array(["12", "2024-01-01"], pa.large_string()), ["12", "2024-01-01"]),
        "tags": (pa.array([[1], None], pa.large_list(pa.int32())), [[1], None]),
    }
    dataset = create(corpus=table(id=[0, 1], blob=[b"a", b"b"], **{name: pair[0] for name, pair in columns.items()}))
    assert {name: column(dataset, name) for name in columns} == {name: pair[1] for name, pair in columns.items()}
    assert findings(dataset) == {"unsupported_column": 1}


def test_held_out_documents_leave_the_corpus_with_all_their_chunks(create):
    dataset = create(corpus=table(doc_id=[0, 0, 1, 1, 2, 2, 3, 3]), queries=None, hold_out=2)
    held = query_column(dataset, "id")
    assert sorted(held + dataset.documents.ids.to_pylist()) == [0, 1, 2, 3]
    assert np.array_equal(dataset.queries("all").vectors, VECTORS[[2 * document for document in held]])
    assert np.array_equal(dataset.vectors, VECTORS[column(dataset, "id")])


def test_sampled_items_exclude_themselves_and_nothing_else_does(create):
    dataset = create(queries=None, exclude_self=True, query_count=5)
    ids = query_column(dataset, "id")
    assert len(set(ids)) == 5
    assert query_column(dataset, "exclude") == [[own] for own in ids]
    assert np.array_equal(dataset.queries("all").vectors, VECTORS[ids])
    assert query_column(create(), "exclude") == [None] * 4


def test_item_queries_can_be_given_by_id_or_by_their_judgments(create):
    listed = create(queries=pa.table({"id": [4, 99], "exclude": [[2], None]}), exclude_self=True)
    assert query_column(listed, "exclude") == [[2, 4], [99]]
    by_judgments = create(queries=None, exclude_self=True, judgments=judged((99, 1, 1), (4, 1, 1)))
    for dataset in (listed, by_judgments):
        assert dataset.queries("all").has_vector.tolist() == [True, False]
        assert np.array_equal(dataset.queries("all").vectors[0], VECTORS[4])


def test_seeded_attributes_belong_to_documents_and_each_query_sees_one_tenant(create):
    corpus = table(source=np.random.default_rng(3).random((2000, 4)), doc_id=np.arange(2000) // 2)
    dataset = create(corpus=corpus, seeded_attributes=True, tenants=10)
    uniform, tenants = (np.array(column(dataset, name)) for name in (UNIFORM_COLUMN, TENANT_COLUMN))
    assert np.array_equal(uniform[::2], uniform[1::2])
    assert 0.07 < (uniform < 0.1).mean() < 0.13
    assert np.bincount(tenants).tolist() == [200] * 10
    for text, tenant in zip(query_column(dataset, "filter"), query_column(dataset, TENANT_COLUMN), strict=True):
        kept = evaluate(parse_filter(text, dataset.attribute_schema), dataset.attributes([TENANT_COLUMN]))
        assert np.array_equal(kept, tenants == tenant)


def test_a_real_tenant_column_keeps_quotes_as_text(create):
    corpus, queries = table(shop=["o'neil", "b", "o'neil"]), query_table(shop=["o'neil"])
    dataset = create(corpus=corpus, queries=queries, tenant_column="shop")
    tree = parse_filter(query_column(dataset, "filter")[0], dataset.attribute_schema)
    assert evaluate(tree, dataset.attributes(["shop"])).tolist() == [True, False, True]


def test_the_sign_of_a_zero_hides_no_equal_vectors(create):
    corpus, queries = np.array([[0, 1], [-0.0, 1], [2, 3], [4, 0]]), np.array([[4, -0.0], [9, 9]])
    found = findings(create(corpus=corpus, queries=queries, training=np.array([[4.0, 0], [7, 7]])))
    assert [found[code] for code in ("repeated_vectors", "queries_in_corpus", "queries_in_training")] == [1, 1, 1]


def test_queries_draw_their_tenants_from_the_rows_that_have_one(create):
    corpus = table(shop=[None, None, None, None, "a", None, None, "b"])
    options = {"queries": np.random.default_rng(0).random((30, 4)), "tenant_column": "shop"}
    drawn = query_column(create(corpus=corpus.to_batches(3), **options), "shop")
    assert set(drawn) == {"a", "b"}
    assert drawn == query_column(create(corpus=corpus, **options), "shop")


def test_judgments_may_name_rows_beside_a_column_of_references(create):
    dataset = create(corpus=table(brand_id=[1, 1, 2], ean_id=[70, 71, 72]), judgments=judged((0, 1, 1)))
    assert dataset.judgments["doc_id"].to_pylist() == [1]


def test_integer_judgments_and_exclusions_find_documents_with_text_ids(create):
    queries = query_table(id=["0", "q"], exclude=[[8], None])
    dataset = create(corpus=table(id=["007", "8", "7"]), queries=queries, judgments=judged((0, 7, 1)))
    assert dataset.judgments.to_pylist() == [{"query_id": "0", "doc_id": "7", "grade": 1}]
    assert query_column(dataset, "exclude") == [["8"], None]


@pytest.mark.parametrize("given", [{"id": ["abc", "éé"]}, {"doc_id": ["abcd", "abcd"]}, {"id": [-1, 12345]}])
def test_text_ids_past_their_limit_are_refused(create, monkeypatch, given):
    monkeypatch.setattr(ids, "MAX_ID_BYTES", 6)
    assert create(corpus=table(id=["abc", "def"], note=["longer than ids", ""])).string_ids
    with refused("the limit for text ids is 6"):
        create(corpus=table(**given))
