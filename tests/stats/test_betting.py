"""Seeded simulations of the interval for means. Each population's true mean is known by construction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recallbench.stats import Units, bounded_mean, unit_numbers, units_needed
from recallbench.stats.betting import _in_blocks, _peak

TRIALS = 400


def plain(values):
    return Units(np.asarray(values, float), np.ones(len(values)))


def coverage(draw, truth):
    rng = np.random.default_rng(1)
    estimates = [bounded_mean(draw(rng)) for _ in range(TRIALS)]
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


@pytest.mark.parametrize("count", [10, 100, 1000])
@pytest.mark.parametrize("recall", [0.5, 0.95, 0.999])
def test_it_covers_ordinary_recall(count, recall):
    assert coverage(lambda rng: plain(rng.binomial(10, recall, count) / 10), recall) >= 0.94


@pytest.mark.parametrize("count", [50, 200, 1000])
def test_it_covers_when_one_query_in_200_fails_outright(count):
    def draw(rng):
        return plain(rng.binomial(10, 0.999, count) / 10 * (rng.random(count) >= 1 / 200))

    assert coverage(draw, 0.999 * 199 / 200) >= 0.94


def grouped(rng, by_group):
    """A group's queries succeed or fail together, and large groups fail more."""
    sizes = rng.choice([1, 20], 100)
    groups = np.repeat(np.arange(100), sizes)
    values = (rng.random(100) < np.where(sizes == 1, 0.99, 0.9))[groups] * 1.0
    return Units.of(values, np.ones(len(values)), groups if by_group else rng.permutation(len(values)))


def test_it_covers_grouped_queries_only_if_the_group_is_the_unit():
    truth = (0.99 + 20 * 0.9) / 21
    assert coverage(lambda rng: grouped(rng, by_group=True), truth) >= 0.94
    assert coverage(lambda rng: grouped(rng, by_group=False), truth) < 0.7


@pytest.mark.parametrize("heavy_recall", [0.5, 0.99])
def test_it_covers_when_weights_go_with_values(heavy_recall):
    def draw(rng):
        heavy = rng.random(500) < 0.05
        return Units(1.0 * (rng.random(500) < np.where(heavy, heavy_recall, 0.9)), np.where(heavy, 19.0, 1.0))

    assert coverage(draw, (heavy_recall + 0.9) / 2) >= 0.94


@pytest.mark.parametrize(("count", "twice"), [(50, 1), (1000, 10), (1000, 500)])
@pytest.mark.parametrize("failing", [0.005, 0.08])
def test_it_covers_when_chance_has_some_queries_asked_twice(count, twice, failing):
    def draw(rng):
        return Units(1.0 * (rng.random(count) >= failing), 1.0 + (rng.permutation(count) < twice), True)

    assert coverage(draw, 1 - failing) >= 0.94


@pytest.mark.parametrize("recall", [1, 0.99])
def test_a_few_repeats_by_chance_hardly_widen_it(recall):
    values, weights = np.random.default_rng(6).binomial(10, recall, 1000) / 10, np.resize([2.0] + [1] * 99, 1000)
    once, by_chance, by_design = (
        (estimate := bounded_mean(units)).high - estimate.low
        for units in (plain(values), Units(values, weights, True), Units(values, weights))
    )
    assert by_chance == pytest.approx(once, rel=0.02)
    assert by_design > 1.4 * once


def test_weights_that_may_go_with_values_need_the_wider_interval():
    def draw(rng, by_chance):
        heavy = rng.permutation(1000) < 10
        return Units(1.0 - (heavy & (rng.random(1000) < 0.22)), 1.0 + heavy, by_chance)

    truth = 1 - 0.22 * 20 / 1010
    assert coverage(lambda rng: draw(rng, False), truth) >= 0.94
    assert coverage(lambda rng: draw(rng, True), truth) < 0.94


def test_it_is_at_most_a_third_as_wide_as_hoeffdings():
    rng = np.random.default_rng(2)
    for _ in range(20):
        estimate = bounded_mean(plain(rng.binomial(10, 0.95, 1000) / 10))
        hoeffding = estimate.hoeffding[1] - estimate.hoeffding[0]
        assert hoeffding == pytest.approx(0.086, abs=0.001)
        assert estimate.high - estimate.low <= min(0.016, hoeffding / 3)


def test_fifty_perfect_queries_prove_only_093():
    estimate = bounded_mean(plain([1] * 50))
    assert (estimate.value, round(estimate.low, 2), estimate.high) == (1, 0.93, 1)


def test_concentrated_weights_widen_it():
    values = np.random.default_rng(3).binomial(10, 0.9, 1000) / 10
    estimates = [bounded_mean(Units(values, 1 / np.arange(1, 1001) ** power)) for power in (0, 0.3, 0.6, 1)]
    assert np.all(np.diff([estimate.high - estimate.low for estimate in estimates]) > 0)


def test_the_order_of_a_file_changes_nothing():
    values = np.sort(np.random.default_rng(4).random(300))
    names = np.arange(300)
    ascending, descending = (
        bounded_mean(Units.of(values[::step], np.ones(300), unit_numbers(names[::step].copy()))) for step in (1, -1)
    )
    assert ascending == descending
    assert [ascending.low, ascending.high] == pytest.approx([values.mean() - 0.04, values.mean() + 0.04], abs=0.01)


@pytest.mark.parametrize(("recall", "goal"), [(1, 0.95), (1, 0.99), (0.97, 0.95), (0.8, 0.75), (0.5, 0.6)])
def test_the_number_needed_is_about_right(recall, goal):
    rng = np.random.default_rng(5)
    needed = units_needed(plain(typical(recall, 20)), goal)

    def proven(count):
        estimates = [bounded_mean(plain(rng.permutation(typical(recall, count)))) for _ in range(20)]
        return np.mean([not estimate.low <= goal <= estimate.high for estimate in estimates])

    assert proven(needed // 2) < 0.5 < proven(round(needed * 1.2))


def typical(recall, count):
    """Values whose mean is as near to `recall` as it can be, half of them perfect."""
    return np.resize([1, 2 * recall - 1], count)


def test_no_number_of_units_proves_perfection():
    assert units_needed(plain([1] * 10), 1) is None


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(1e-9, 1e9)), min_size=1, max_size=30))
def test_bounds_are_in_order_for_any_input(pairs):
    estimate = bounded_mean(Units(*np.array(pairs).T))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_nothing_gives_no_number():
    assert bounded_mean(Units.of(np.array([np.nan, 1]), np.array([1.0, 0]), np.arange(2))).value is None


@pytest.mark.parametrize("count", [1, 100, 4_096, 9_001])
@pytest.mark.parametrize("drift", [-1, -0.01, 0, 0.01, 1])
def test_the_peak_of_a_game_is_its_highest_running_total(count, drift):
    for steps in np.random.default_rng(count).standard_t(3, (20, count)).clip(-3, 3) + drift:
        assert _peak(_in_blocks(np.expm1(steps))) == pytest.approx(np.cumsum(steps).max(), abs=1e-8)
