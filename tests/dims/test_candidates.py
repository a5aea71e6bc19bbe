import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from recallbench.base.errors import BadInput
from recallbench.base.progress import SILENT
from recallbench.data import Dataset, create_dataset
from recallbench.studies.dims import blocks, projection
from tests.dims.worlds import DIMENSION, World, lists, rotation, unit, value
from tests.support import ROOT

approx = pytest.approx


def exported(record, row):
    return np.load(Path(record.path) / row.projection)


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
def test_reduced_candidates_score_as_a_plain_svd_and_a_plain_slice_do(world, dims, tmp_path, metric):
    world = world.mapped(lambda rows: rows + 0.3)
    record = dims(world.save(tmp_path / "d", metric=metric), dims=[4], method=["pca", "truncate"], split="all")
    prepared = world.mapped(unit) if metric == "cosine" else world
    mean = prepared.items.mean(axis=0) * (metric != "ip")
    axes = np.linalg.svd(prepared.items - mean, full_matrices=False)[2][:4].T
    pca, truncated = record.candidates
    assert value(record.baseline) == approx(world.ndcg(metric).mean())
    assert value(pca) == approx(prepared.mapped(lambda rows: (rows - mean) @ axes).ndcg(metric).mean())
    assert value(truncated) == approx(world.mapped(lambda rows: rows[:, :4]).ndcg(metric).mean())
    assert pca.vector_bytes == 200 * 4 * 4


def test_unit_vectors_are_renormalised_after_truncation_under_any_metric(world, dims, tmp_path):
    record = dims(world.mapped(unit).save(tmp_path / "d", metric="ip"), dims=[4], method=["truncate"], split="all")
    assert value(record.candidates[0]) == approx(world.mapped(lambda rows: rows[:, :4]).ndcg("cosine").mean())


def test_pca_in_many_blocks_far_from_the_origin_finds_the_same_axes(world, tmp_path, monkeypatch):
    data = world.mapped(lambda rows: np.sort(rows, axis=0) + 1e4).save(tmp_path / "d", metric="l2")
    monkeypatch.setattr(projection, "_PCA_ROWS", 7)
    [fitted] = projection.principal_components(data, [3], SILENT)
    rows = np.asarray(data.vectors, np.float64)
    axes = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[2][:3]
    assert fitted.mean == approx(rows.mean(axis=0))
    assert np.abs(axes @ fitted.axes) == approx(np.eye(3), abs=1e-5)


def test_without_judgments_pca_at_full_width_keeps_the_ranking_under_cosine(world, dims, tmp_path):
    data = world.mapped(lambda rows: rows + 2).save(tmp_path / "d", judged=False)
    [pca] = dims(data, dims=[DIMENSION]).candidates
    assert value(pca, "overlap@10") == 1


def test_pca_without_centring_is_tried_too_where_centring_alone_does_harm(world, dims, tmp_path):
    # Most of a query's length is in a direction that no item has, so the items' mean swamps the rest of it.
    common, *_, unused = np.linalg.svd(world.items)[2]
    shifted = world.mapped(lambda rows: unit(rows + common))
    record = dims(replace(shifted, queries=shifted.queries + 5 * unused).save(tmp_path / "d"), dims=[DIMENSION])
    pca, svd = record.candidates
    assert (pca.name, svd.name, exported(record, svd)["mean"].any()) == ("pca-16", "svd-16", False)
    assert value(pca) < value(svd) == approx(value(record.baseline))


def test_pca_is_fitted_on_the_training_set_where_there_is_one(world, dims, tmp_path):
    training = np.random.default_rng(1).normal(5, 1, (50, DIMENSION))
    record = dims(world.save(tmp_path / "d", metric="l2", training=training), dims=[4])
    assert exported(record, record.candidates[0])["mean"] == approx(training.mean(axis=0), abs=1e-5)
    assert "training set (50 vectors)" in record.candidates[0].procedure


@pytest.mark.parametrize("metric", ["cosine", "l2", "ip"])
def test_a_shared_rotation_changes_no_measure_and_gives_stability_1(world, dims, tmp_path, metric):
    # Equal items make ties, which rounding after a rotation could break either way.
    world = world.mapped(lambda rows: np.concatenate([rows[:-20], rows[:20]]))
    turned = [
        world.mapped(lambda rows, n=n: rows @ rotation(n)).save(tmp_path / f"r{n}", metric=metric) for n in (1, 2)
    ]
    record = dims(world.save(tmp_path / "d", metric=metric), trained=[turned], dims=[4], margin=0.05)
    pca, rotated = record.candidates
    assert rotated.exact_measures == record.baseline.exact_measures
    assert rotated.stability.neighbour_overlap.value == 1
    assert rotated.stability.standard_deviation == 0
    assert value(dims(turned[0], dims=[4]).candidates[0]) == approx(value(pca))


def test_truncation_is_not_projection(dims, tmp_path):
    def first_is_a(name, turn):
        data = create_dataset(
            tmp_path / name,
            corpus=pa.table({"id": ["A", "B"], "vector": lists(np.array([[0.8, 0.2], [-0.5, 0]]) @ turn)}),
            queries=pa.table({"id": ["q"], "vector": lists(np.array([[1, 0]]) @ turn), "split": ["validation"]}),
            judgments=pa.table({"query_id": ["q"], "doc_id": ["A"]}),
            metric="l2",
        )
        record = dims(data, dims=[1], method=["pca", "truncate"], k=1)
        return {row.method: value(row, "nDCG@1") for row in record.rows}

    assert first_is_a("plain", np.eye(2)) == {"original": 1, "pca": 1, "truncate": 1}
    assert first_is_a("turned", np.array([[0, 1], [-1, 0]])) == {"original": 1, "pca": 1, "truncate": 0}


def test_truncation_is_unsupported_except_at_declared_matryoshka_widths(data, dims):
    record = dims(data, dims=[4, 8], method=["truncate"], matryoshka=[8])
    assert [row.supported for row in record.candidates] == [False, True]
    assert any(note.startswith("Unsupported: truncate-4.") for note in record.notes)


def test_storage_rounds_items_and_not_queries(world, dims, tmp_path):
    data = world.save(tmp_path / "d", metric="l2")
    record = dims(data, storage=["float16", "int8"], margin=0.2, split="all")
    int8, float16 = record.candidates
    low, step = world.items.min(axis=0), np.ptp(world.items, axis=0) / 255
    kept = Dataset.open(Path(record.path) / record.selected.dataset)
    assert kept.vectors == approx(low + step * np.rint((world.items - low) / step), abs=1e-5)
    assert np.array_equal(kept.queries("all").vectors, data.queries("all").vectors)
    assert (int8.vector_bytes, float16.vector_bytes) == (200 * 16, 200 * 16 * 2)
    assert int8.space == float16.space == data.manifest.space
    assert value(int8, "overlap@10") < value(float16, "overlap@10") <= 1


def test_values_too_large_for_float16_are_refused_and_nothing_is_left(world, dims, tmp_path):
    with pytest.raises(BadInput, match="float16 cannot hold"):
        dims(world.mapped(lambda rows: rows * 1e6).save(tmp_path / "d", metric="l2"), storage=["float16"])
    assert [path.name for path in tmp_path.iterdir()] == ["d"]


@pytest.mark.parametrize(("method", "storage"), [("pca", "int8"), ("truncate", "float32")])
def test_the_manuals_lines_apply_the_exported_projection(data, dims, monkeypatch, method, storage):
    record = dims(data, dims=[8], method=[method], storage=[storage], margin=0.5)
    snippet = re.search(r"```python\n(import numpy.*?)```", (ROOT / "docs/dims.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(record.path)
    names = {}
    exec(re.sub(r'"\S+\.npz"', repr(record.selected.projection), snippet), names)
    kept, saved, project = Dataset.open(record.selected.dataset), names["saved"], names["project"]
    assert (saved["source_space"], saved["space"]) == (data.space_id, kept.space_id)
    assert project(data.queries("all").vectors) == approx(kept.queries("all").vectors, abs=1e-5)
    tolerance = float(saved["step"].max()) * 0.51 if storage == "int8" else 1e-6
    assert project(data.vectors) == approx(kept.vectors, abs=tolerance)


def test_each_projection_has_a_space_of_its_own(world, data, dims, tmp_path):
    first = dims(data, dims=[4, 8], method=["pca", "truncate"])
    refitted = dims(world.save(tmp_path / "d", items=slice(150), space=data.space_id), dims=[4])
    assert len({row.space.id for row in [*first.rows, *refitted.candidates]}) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "nothing to compare"),
        ({"dims": [17]}, "from 1 to 16"),
        ({"dims": [0]}, "from 1 to 16"),
        ({"dims": [4], "method": ["pcaa"]}, "Did you mean 'pca'"),
        ({"dims": [4], "matryoshka": [4]}, "only with --method truncate"),
        ({"dims": [4], "margin": float("nan")}, "--margin"),
        ({"dims": [4], "run": {"rate": 5}}, "--rate applies only with --backend"),
        ({"dims": [4], "measure": ["ann_recall@10"]}, "only with --backend"),
        ({"dims": [4], "measure": ["R@20"]}, "raise -k"),
        ({"dims": [4], "filter": "shelf > 9"}, "nothing can be scored"),
        ({"dims": [4], "split": "dev"}, "Unknown split"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(data, dims, tmp_path, settings, message):
    with pytest.raises(BadInput, match=message):
        dims(data, **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert data.test_uses() == 0


def test_a_corpus_of_many_blocks_is_projected_and_rounded_in_order(dims, tmp_path, monkeypatch):
    data = World.make(items=5_000, queries=40).save(tmp_path / "d")
    whole = dims(data, dims=[6], storage=["int8"], margin=0.5)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1)
    parts = dims(data, dims=[6], storage=["int8"], margin=0.5)
    kept = [Dataset.open(Path(record.path) / record.selected.dataset).vectors for record in (whole, parts)]
    assert np.mean(np.abs(kept[0] - kept[1]) < 1e-5) > 0.999
