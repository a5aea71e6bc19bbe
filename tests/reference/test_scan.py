import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from recallbench.reference import Ranking, Tuning, jobs, narrow, nearest, scan, screens, shortlist
from recallbench.reference.frame import OutOfRange
from recallbench.reference.integer_product import exact_levels, multiplier
from recallbench.reference.pilot import in_pilot, pilot_depth
from recallbench.reference.scan import integers_pay
from recallbench.reference.search import NO_EXCLUSIONS, Job, Search
from recallbench.reference.workers import Workers
from tests.reference.oracle import INT8, KINDS, assert_same_bytes, hard_vectors, naive_lists, naive_scores

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

METRICS = ["cosine", "ip", "l2"]
LADDERS = [(*INT8, "float32", "float64"), INT8, ("float32",), ("float64",), (), None]


@pytest.fixture
def scored_pairs(monkeypatch):
    """How many pairs each call scored exactly."""
    counts, score = [], Search.score
    monkeypatch.setattr(Search, "score", lambda *given: counts.append(len(given[1])) or score(*given))
    return counts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("metric", METRICS)
def test_every_screen_gives_the_bytes_of_a_naive_scan(metric, kind, monkeypatch):
    monkeypatch.setattr(jobs, "_EFFICIENT_QUERIES", 1)
    vectors, queries = np.split(hard_vectors(kind, np.random.default_rng(1), 620, 33), [600])
    expected = naive_lists(metric, vectors, queries, 7)
    # With no ladder the job is narrow: one product, or one for each block of queries.
    for tuning in [*(Tuning(ladder, tile_rows=64, block_queries=32) for ladder in LADDERS), Tuning(narrow_cells=4_000)]:
        assert_same_bytes(nearest(vectors, queries, 7, metric, threads=1, tuning=tuning), expected)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    metric=st.sampled_from(METRICS),
    kinds=st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=2),
    ladder=st.sampled_from(LADDERS),
)
def test_no_block_size_thread_count_or_row_order_changes_a_byte(seed, metric, kinds, ladder):
    rng = np.random.default_rng(seed)
    rows, count = rng.integers(1, 500), rng.integers(1, 40)
    dimension, k = rng.choice([1, 2, 7, 32, 130]), rng.choice([1, 3, 10, 100])
    vectors, queries = np.split(hard_vectors(kinds[0], rng, rows + count, dimension), [rows])
    if len(kinds) > 1:
        queries = hard_vectors(kinds[1], rng, count, dimension)
    documents = rng.integers(0, rows // 3 + 1, rows) if rng.random() < 0.4 else np.arange(rows)
    allowed = rng.random((count, rows)) < rng.random((count, 1)) if rng.random() < 0.4 else None
    order = rng.permutation(rows)
    result = nearest(
        vectors[order],
        queries,
        k,
        metric,
        ordinals=documents[order],
        visibility=None if allowed is None else lambda block: lambda tile: allowed[block][:, order[tile]].T,
        threads=int(rng.integers(1, 4)),
        tuning=Tuning(
            ladder,
            tile_rows=rng.choice([13, 32, 1024]),
            block_queries=rng.choice([7, 32, 512]),
            narrow_cells=rng.choice([0, 2**12, 2**21]),
            segment_bytes=rng.choice([2**15, 2**30]),
        ),
    )
    assert_same_bytes(result, naive_lists(metric, vectors, queries, k, documents, allowed))


@pytest.mark.parametrize("name", [*INT8, "float32", "float64"])
@pytest.mark.parametrize("metric", METRICS)
def test_every_exact_score_lies_within_its_radius_and_above_no_cut_that_drops_it(metric, name):
    rng, checked = np.random.default_rng(2), 0
    for kind in KINDS:
        for dimension in (1, 3, 200):
            vectors, queries = np.split(hard_vectors(kind, rng, 108, dimension), [100])
            try:
                screen = screens.make_screen(name, metric, vectors, np.arange(100), queries, np.arange(8))
                segment = screen.encode_rows(vectors, np.arange(100), 100, Workers())
                block = screen.encode_queries(queries)
            except OutOfRange:
                assert kind == "near overflow"
                continue
            exact = np.stack([naive_scores(metric, vectors[segment.rows], query) for query in queries], axis=1)
            raw = block.multiply(segment.codes)
            estimates, radii = block.intervals(segment, *np.indices(raw.shape), raw)
            assert (np.abs(estimates - exact) <= radii).all(), kind
            assert (raw >= block.cuts(segment, np.zeros(100, int), exact)).all(), kind
            checked += 1
    assert checked >= 3 * (len(KINDS) - 1)


# An offset of 100 would put every cosine within float32's rounding of the others.
@pytest.mark.parametrize(
    ("metric", "offset"), [*((each, 0) for each in METRICS), ("cosine", 10), ("ip", 100), ("l2", 1e3)]
)
def test_the_screens_leave_few_pairs_to_score_exactly(metric, offset, scored_pairs):
    vectors, queries = np.split(np.random.default_rng(3).standard_normal((20_050, 48), np.float32) + offset, [20_000])
    for ladder in LADDERS[0], ("float32", "float64"):
        scored_pairs.clear()
        nearest(vectors, queries, 10, metric, threads=1, tuning=Tuning(ladder))
        assert 50 * 10 <= sum(scored_pairs) < 50 * (0.002 if offset else 0.001) * len(vectors)


def test_a_floor_that_was_guessed_too_high_is_noticed(monkeypatch):
    pytest.importorskip("onnxruntime")
    make_screen = screens.make_screen

    def optimistic(*given):
        screen = make_screen(*given)
        screen.likely_error = -30.0
        return screen

    monkeypatch.setattr("recallbench.reference.scan.make_screen", optimistic)
    vectors, queries = np.split(hard_vectors("plain", np.random.default_rng(4), 3_020, 32), [3_000])
    result = nearest(vectors, queries, 10, "l2", tuning=Tuning(("int8",), tile_rows=64, block_queries=32))
    assert_same_bytes(result, naive_lists("l2", vectors, queries, 10))


@pytest.fixture
def screens_made(monkeypatch):
    names = []
    monkeypatch.setattr(scan, "make_screen", lambda *given: names.append(given[0]) or screens.make_screen(*given))
    return names


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    metric=st.sampled_from(METRICS),
    kind=st.sampled_from(list(KINDS)),
    ladder=st.sampled_from(LADDERS[:4]),
)
def test_a_pilot_of_many_tiles_changes_no_byte(seed, metric, kind, ladder):
    rng = np.random.default_rng(seed)
    rows, k = 2_000, rng.choice([5, 20, 100])
    vectors, queries = np.split(hard_vectors(kind, rng, rows + 20, 8), [rows])
    documents = rng.integers(0, rows // 3, rows) if rng.random() < 0.4 else rng.permutation(rows)
    allowed = rng.random((20, rows)) < rng.random((20, 1)) ** 3 if rng.random() < 0.4 else None
    result = nearest(
        vectors,
        queries,
        k,
        metric,
        ordinals=documents,
        visibility=None if allowed is None else lambda block: lambda tile: allowed[block][:, tile].T,
        threads=int(rng.integers(1, 3)),
        tuning=Tuning(ladder, tile_rows=rng.choice([16, 37]), block_queries=20),
    )
    assert_same_bytes(result, naive_lists(metric, vectors, queries, k, documents, allowed))


@pytest.mark.parametrize("name", [*INT8, "float32"])
def test_a_pilot_that_holds_all_the_best_documents_costs_one_more_scan(name, screens_made):
    vectors, queries = np.split(hard_vectors("plain", np.random.default_rng(7), 3_020, 16), [3_000])
    vectors[~in_pilot(np.arange(3_000))] += 2
    tuning = Tuning((name, "float64", "float32"), tile_rows=32, block_queries=20)
    result = nearest(vectors, queries, 100, "l2", threads=1, tuning=tuning)
    assert screens_made == [name, "float64"]
    assert_same_bytes(result, naive_lists("l2", vectors, queries, 100))


@pytest.mark.parametrize("name", [*INT8, "float32"])
@pytest.mark.parametrize("layout", ["sorted", "interleaved", "chunked"])
def test_the_pilot_is_a_fair_sample_however_neighbours_are_stored(layout, name, screens_made):
    rng, rows = np.random.default_rng(8), np.arange(12_800)
    centres = 3 * rng.standard_normal((64, 16), np.float32)
    vectors = centres[rows % 64 if layout == "interleaved" else rows // 200] + hard_vectors("plain", rng, 12_800, 16)
    documents = rows // 4 if layout == "chunked" else rows
    tuning = Tuning((name, "float64"), tile_rows=64, block_queries=64)
    result = nearest(vectors, centres, 40, "l2", ordinals=documents, threads=1, tuning=tuning)
    assert screens_made == [name]
    assert_same_bytes(result, naive_lists("l2", vectors, centres, 40, documents))


def test_the_pilot_misleads_under_one_query_in_a_million():
    share, ks = in_pilot(np.arange(10**6)).mean(), np.arange(1, 10_002)
    assert share == pytest.approx(1 / 16, rel=0.02)
    assert binom.sf(np.array([pilot_depth(k) for k in ks]) - 1, ks - 1, 1 / 16).max() < 1e-6


@given(count=st.integers(1, 20_000), size=st.integers(0, 3_000), threads=st.integers(1, 9))
def test_shares_cover_each_item_once_and_keep_to_their_size(count, size, threads):
    shares = [range(count)[span] for span in Workers(threads).shares(count, size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert all(1 <= len(share) <= max(size, 1) for share in shares)


def test_a_cpu_whose_products_saturate_gets_narrower_codes_and_the_same_lists(monkeypatch):
    pytest.importorskip("onnxruntime")

    def saturating(right):
        def multiply(left):
            terms = left.astype(np.int32)[:, :, None] * right
            return (terms[:, 0::2] + terms[:, 1::2]).clip(-(2**15), 2**15 - 1).sum(axis=1, dtype=np.int32)

        return multiply

    monkeypatch.setattr("recallbench.reference.integer_product.multiplier", saturating)
    monkeypatch.setattr(screens, "multiplier", saturating)
    monkeypatch.setattr(screens, "exact_levels", exact_levels.__wrapped__)
    assert screens.exact_levels() == 63
    vectors, queries = np.split(np.random.default_rng(5).choice(np.float32([-1, 1]), (520, 32)), [500])
    result = nearest(vectors, queries, 5, "ip", tuning=Tuning(("int8",)))
    assert_same_bytes(result, naive_lists("ip", vectors, queries, 5))


def test_without_onnxruntime_a_large_job_gets_the_float_screens(monkeypatch):
    vectors, queries = np.broadcast_to(np.float32(1), (2, 10**6, 128))
    search = Search("l2", vectors, np.arange(10**6), False, queries, NO_EXCLUSIONS, Ranking.empty(1, 10))
    job = Job(np.arange(5_000), np.arange(10**6))
    assert integers_pay(search, job) == bool(INT8)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("recallbench.reference.scan.exact_levels", exact_levels.__wrapped__)
    assert not integers_pay(search, job)


@pytest.mark.parametrize("cells", [2**21, 2**17])
def test_a_narrow_job_whose_floor_was_guessed_too_high_is_scanned_again(monkeypatch, cells):
    monkeypatch.setattr(narrow, "_MARGIN", -2_000.0)
    vectors, queries = np.split(hard_vectors("plain", np.random.default_rng(4), 2_100, 32), [2_000])
    result = nearest(vectors, queries, 10, "l2", tuning=Tuning(narrow_cells=cells))
    assert_same_bytes(result, naive_lists("l2", vectors, queries, 10))


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32), k=st.sampled_from([1, 3, 40]), spacing=st.sampled_from([1, 9_000]))
def test_a_ranking_keeps_each_documents_best_score_however_unevenly_pairs_arrive(seed, k, spacing):
    rng = np.random.default_rng(seed)
    asked, documents = (rng.zipf(1.7, 400) % 9 * spacing), rng.integers(0, 90, 400)
    scores = rng.integers(-5, 5, 400).astype(float)
    ranking = Ranking.empty(8 * spacing + 1, k)
    for part in np.split(np.arange(400), np.sort(rng.integers(0, 400, 2))):
        ranking.offer(asked[part], documents[part], scores[part])
    for query in set(asked.tolist()):
        best = dict(sorted(zip(documents[asked == query], scores[asked == query], strict=True)))
        expected = sorted(best.items(), key=lambda pair: (-pair[1], pair[0])) + [(-1, -np.inf)] * k
        assert list(zip(ranking.ordinals[query], ranking.scores[query], strict=True)) == expected[:k]


def test_integer_products_are_exact_at_the_extremes_of_this_cpus_range():
    pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(6)
    left = rng.choice(np.uint8([0, 255]), (50, 1000))
    right = rng.choice(np.int8([-exact_levels(), exact_levels()]), (1000, 70))
    np.testing.assert_array_equal(multiplier(right)(left), left.astype(np.int64) @ right)


def test_memory_does_not_grow_with_the_number_of_ties(monkeypatch):
    monkeypatch.setattr(shortlist, "_CAPACITY", 2**13)
    monkeypatch.setattr("recallbench.reference.scan._PAIRS_AT_ONCE", 2**14)
    # Its block is never touched and takes no memory, but tracemalloc would count it.
    monkeypatch.setattr("recallbench.reference.workers.keep_freed_memory", lambda: None)
    vectors, queries = np.ones((20_000, 2), np.float32), np.ones((64, 2), np.float32)
    tracemalloc.start()
    result = nearest(
        vectors, queries, 3, "l2", threads=1, tuning=Tuning(tile_rows=64, block_queries=64, narrow_cells=2**14)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.ordinals == [0, 1, 2]).all()
    assert peak < 8 * len(vectors) * len(queries)  # Less than one index for each tied pair.
