import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recallbench.data import Dataset
from recallbench.data.formats.qdrant import conditions_sql
from recallbench.filters import evaluate, parse_filter
from tests.data.samples import (
    QUERIES,
    VECTORS,
    column,
    findings,
    nearest,
    query_column,
    refused,
    write_beir,
    write_bin,
    write_hdf5,
    write_jsonl,
    write_spmat,
    write_vecs,
)
from tests.support import public_data, recallbench, recallbench_json


def supplied(dataset):
    return dataset.supplied_reference["ids"].to_pylist()


def passing(dataset):
    attributes = dataset.attributes(dataset.attribute_schema.names)
    trees = [text and parse_filter(text, attributes.schema) for text in query_column(dataset, "filter")]
    return [tree and np.flatnonzero(evaluate(tree, attributes)).tolist() for tree in trees]


@pytest.mark.parametrize(
    ("distance", "metric"), [("angular", "cosine"), (np.bytes_("euclidean"), "l2"), ("normalized", "ip"), ("ip", "ip")]
)
def test_hdf5_says_its_metric_and_train_is_the_corpus(load, tmp_path, distance, metric):
    dataset = load(write_hdf5(tmp_path / "a.hdf5", distance), metric=None)
    assert dataset.metric == metric
    assert np.array_equal(dataset.vectors, VECTORS)
    assert np.array_equal(dataset.training, VECTORS + 0.5)
    assert supplied(dataset) == nearest(3).tolist()


def test_hdf5_with_no_metric_or_one_that_we_lack_is_refused(load, tmp_path):
    with refused("Give --metric"):
        load(write_hdf5(tmp_path / "a.hdf5", None), metric=None)
    with refused("hamming"):
        load(write_hdf5(tmp_path / "b.hdf5", "hamming"))


@pytest.mark.parametrize("change", [{"metric": "ip"}, {"tenants": 2}, {"exclude_self": True}])
def test_neighbours_made_under_other_rules_are_not_used(load, tmp_path, change):
    dataset = load(write_hdf5(tmp_path / "a.hdf5", "euclidean"), **change)
    assert dataset.supplied_reference is None
    assert "supplied_reference_unused" in findings(dataset)


def test_texmex_neighbours_fit_one_corpus_only(load, tmp_path):
    write_vecs(tmp_path / "x_query.bvecs", QUERIES, "u1")
    write_vecs(tmp_path / "x_learn.bvecs", VECTORS + 1, "u1")
    write_vecs(tmp_path / "x_groundtruth.ivecs", nearest(12), "<i4")
    write_vecs(tmp_path / "x_base.bvecs", VECTORS[:10], "u1")
    (tmp_path / "._x_base.bvecs").write_text("as an archive from a Mac has")
    dataset = load(tmp_path)
    assert (dataset.supplied_reference, findings(dataset)) == (None, {"supplied_reference_unused": 8})
    assert np.array_equal(dataset.training, VECTORS + 1)


def test_a_folder_s_files_of_ids_name_its_arrays(load, tmp_path):
    for name, array in {
        "corpus": VECTORS[:2],
        "queries": QUERIES[:2],
        "corpus_ids": [5, 1],
        "query_ids": [1, 0],
    }.items():
        np.save(tmp_path / f"{name}.npy", array)
    dataset = load(tmp_path)
    assert (column(dataset, "id"), query_column(dataset, "id")) == ([5, 1], [1, 0])


@pytest.mark.parametrize("distances", [b"", bytes(32)])
def test_big_ann_documents_need_all_of_the_query_s_tags(load, tmp_path, distances):
    write_bin(tmp_path / "base.10M.u8bin", VECTORS[:3], "u1")
    write_bin(tmp_path / "query.public.u8bin", QUERIES, "u1")
    write_bin(tmp_path / "GT.public.ibin", np.array([[0, 1], [1, -1], [2, 0], [-1, -1]]), "<i4", distances)
    write_spmat(tmp_path / "base.metadata.spmat", [[1], [1, 2], []])
    write_spmat(tags := tmp_path / "query.metadata.spmat", [[1], [1, 2], [], [8]])
    dataset = load(tmp_path)
    assert passing(dataset) == [[0, 1], [1], None, []]
    assert supplied(dataset) == [[0, 1], [1], [2, 0], []]
    tags.write_bytes(np.array([2**60, 9, 5], "<i8").tobytes())
    with refused("query.metadata.spmat has 24 bytes"):
        load(tmp_path)


def test_vectordbbench_ids_and_labels_follow_shuffled_rows(load, tmp_path):
    order = np.random.default_rng(0).permutation(12)
    for shard, ids in enumerate(np.split(order, 2)):
        pq.write_table(
            pa.table({"id": ids, "emb": list(VECTORS[ids])}), tmp_path / f"shuffle_train-0{shard}-of-2.parquet"
        )
    pq.write_table(pa.table({"id": range(4), "emb": list(QUERIES)}), tmp_path / "test.parquet")
    pq.write_table(pa.table({"id": range(4), "neighbors_id": list(nearest(3))}), tmp_path / "neighbors.parquet")
    pq.write_table(pa.table({"id": range(11), "labels": list("abcdefghijk")}), tmp_path / "scalar_labels.parquet")
    dataset = load(tmp_path)
    assert column(dataset, "id") == order.tolist()
    assert column(dataset, "labels") == [[*"abcdefghijk", None][row] for row in order]
    assert supplied(dataset) == nearest(3).tolist()


@pytest.mark.parametrize("spelling", [int, "d{}".format])
def test_labels_in_no_order_and_many_pieces_find_their_rows(load, tmp_path, monkeypatch, spelling):
    monkeypatch.setattr("recallbench.data.formats.parquet.BATCH_BYTES", 200)
    random = np.random.default_rng(0)
    ids, labelled = ([spelling(7 * each) for each in random.permutation(300)[:200].tolist()] for _ in range(2))
    pq.write_table(pa.table({"id": ids, "emb": list(random.random((200, 4)))}), tmp_path / "train.parquet")
    pq.write_table(pa.table({"emb": list(QUERIES)}), tmp_path / "test.parquet")
    labels = pa.table({"id": labelled, "labels": [f"of {each}" for each in labelled]})
    pq.write_table(labels, tmp_path / "scalar_labels.parquet", row_group_size=30)
    assert column(load(tmp_path), "labels") == [f"of {each}" if each in labelled else None for each in ids]


def test_qdrant_conditions_become_filters_on_scalars_and_lists(load, tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS[:3])
    payloads = [
        {"id": "x", "tags": ["a", "it's"], "n": 1, "m": 1},
        {"id": "x", "tags": "a", "n": 2.5, "m": "one"},
        None,
    ]
    write_jsonl(tmp_path / "payloads.jsonl", payloads)
    conditions = [
        {"and": [{"tags": {"match": {"value": "a"}}}, {"n": {"range": {"gt": 1, "lte": None}}}]},
        {"or": [{"tags": {"match": {"any": ["it's"]}}}, {"n": {"match": {"value": 9}}}]},
        {"and": [{"id": {"match": {"value": "x"}}}]},
        None,
    ]
    tests = [{"query": [1, 2, 3, 4], "conditions": condition, "closest_ids": [1]} for condition in conditions]
    write_jsonl(tmp_path / "tests.jsonl", tests)
    dataset = load(tmp_path)
    assert passing(dataset) == [[1], [0], [0, 1], None]
    assert findings(dataset)["mixed_types"] == 1
    write_jsonl(tmp_path / "tests.jsonl", [tests[0], {**tests[0], "conditions": {"and": [{"a": {"geo": {}}}]}}])
    with refused("tests.jsonl, line 2: the geo condition on 'a' is not supported"):
        load(tmp_path)


def test_every_shipped_qdrant_condition_parses_or_is_refused_as_geo():
    lines = (public_data("qdrant-style") / "shipped_conditions" / "tests.jsonl").read_text().splitlines()
    kinds = {"color": pa.string(), "size": pa.int64(), "flag": pa.bool_(), "ts": pa.timestamp("us", "UTC")}
    parsed = 0
    for number, line in enumerate(lines):
        kind = pa.string() if number < 3 else pa.float64()
        schema = pa.schema(kinds | {"a": kind, "b": kind, "rank": pa.int64()})
        if "geo" in line:
            with refused("geo"):
                conditions_sql(json.loads(line)["conditions"], schema)
        elif text := conditions_sql(json.loads(line)["conditions"], schema):
            parsed += parse_filter(text, schema).ByteSize() > 0
    assert parsed == 14


@pytest.mark.parametrize(
    ("qrels", "splits"),
    [
        ({"train": [0], "dev": [1], "test": [2]}, [None, "validation", "test", None]),
        ({"train": [0, 2], "test": [2]}, ["validation", None, "test", None]),
        ({"test": [2, 3]}, [None, None, "test", "test"]),
    ],
)
def test_only_judged_queries_belong_to_a_beir_split(load, tmp_path, qrels, splits):
    folder = write_beir(tmp_path / "beir", qrels)
    dataset = load(folder, corpus=folder / "c.npy", queries=folder / "q.npy")
    assert query_column(dataset, "split") == splits
    assert query_column(dataset, "exclude") == [None] * 4
    assert dataset.queries("all").slice_columns == []


def test_beir_needs_vectors_in_its_own_order(load, tmp_path):
    folder = write_beir(tmp_path / "beir", {"test": [0]})
    with refused("no 'vector' column.*--embed"):
        load(folder)
    backwards = write_jsonl(tmp_path / "v.jsonl", [{"id": 11 - row, "vector": [1, 2, 3, 4]} for row in range(12)])
    with refused("same order"):
        load(folder, corpus=backwards, queries=folder / "q.npy")


def test_scifact_imports_with_its_published_counts(load):
    vectors = public_data("scifact-minilm")
    dataset = load(public_data("scifact"), corpus=vectors / "corpus.npy", queries=vectors / "queries.npy")
    counts = dataset.manifest.counts
    assert (counts.documents, counts.validation, counts.test, counts.judgments) == (5183, 809, 300, 339 + 919)
    assert column(dataset, "id")[0] == 4983
    assert np.array_equal(dataset.vectors, np.load(vectors / "corpus.npy"))


@pytest.mark.parametrize(
    "name",
    ["crime-and-punishment.vec", "euclidean_vectors.bin", "lee_fasttext.vec", "test_glove.txt", "word2vec_pre_kv_c"],
)
def test_word_vectors_read_as_gensim_reads_them(load, name):
    path = public_data("wordvectors") / name
    read = pytest.importorskip("gensim.models").KeyedVectors.load_word2vec_format
    theirs, ours = read(path, binary=name.endswith(".bin"), no_header="glove" in name), load(path)
    assert column(ours, "id") == theirs.index_to_key
    assert np.array_equal(ours.vectors, theirs.vectors)


def test_the_other_public_samples_import(load):
    shards = sorted(public_data("diskann").glob("*.fbin"))
    expected = np.concatenate([np.fromfile(shard, "<f4", offset=8).reshape(256, 128) for shard in shards])
    assert np.array_equal(load(public_data("diskann") / "*.fbin", exclude_self=True).vectors, expected)
    assert supplied(load(public_data("qdrant-style") / "random-100")) == [[row] for row in range(10)]
    path = public_data("hdf5-opensearch") / "small-nested-works.hdf5"
    with h5py.File(path) as file:
        assert np.array_equal(load(path).vectors, file["train"])


def test_the_command_confirms_published_neighbours(tmp_path):
    done = recallbench_json("import", public_data("siftsmall"), "--metric", "l2", "--out", tmp_path / "sift")
    assert (done["counts"]["documents"], done["counts"]["queries"], done["dimension"]) == (10_000, 100, 128)
    assert [(finding["code"], finding["count"]) for finding in done["findings"]] == [("supplied_reference", 0)]


def test_the_command_shows_and_records_neighbours_of_the_right_length_but_for_other_data(tmp_path):
    source = write_hdf5(tmp_path / "a.hdf5", "euclidean", neighbours=nearest(12)[:, -3:])
    assert "differ from the exact reference" in recallbench("import", source, "--out", tmp_path / "d").stdout
    assert findings(Dataset.open(tmp_path / "d")) == {"supplied_reference": 4}


def test_the_command_refuses_a_missing_file_with_one_message(tmp_path):
    done = recallbench("import", "--corpus", tmp_path / "none.npy", "--metric", "l2", "--out", tmp_path / "d", code=2)
    assert done.stderr == f"Error: There is no file {tmp_path / 'none.npy'}.\n"
