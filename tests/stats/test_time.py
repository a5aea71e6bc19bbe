"""Intervals for what is correlated in time: timeouts that come in bursts, and percentiles of latency."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from recallbench.stats import (
    BLOCKS,
    Samples,
    Units,
    bounded_mean,
    samples_needed,
    share_over_time,
    t_interval,
    time_reach,
    widened,
)
from recallbench.stats.distributions import binomial_quantile, t_critical

TRIALS = 400


def samples(values, repeats=1):
    trials = np.array_split(np.array(values, np.float32), repeats)
    return Samples([np.array_split(trial, BLOCKS) for trial in trials])


def stalls(rng, count, bursts, share):
    """Which of `count` requests meet a stall. Stalls start at random, `bursts` to a run, and hit `share` on average."""
    length = round(-np.log(1 - share) * count / bursts)
    starts = rng.integers(0, count, rng.poisson(bursts))
    stalled = np.zeros(count, bool)
    stalled[(starts[:, None] + np.arange(length)) % count] = True
    return stalled


def by_block(values):
    return values.reshape(1, BLOCKS, -1).sum(axis=2).astype(float)


@pytest.mark.parametrize("alpha", [0.05, 0.001])
@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 29, 500])
def test_t_quantiles_equal_scipys(degrees, alpha):
    assert t_critical(degrees, alpha) == pytest.approx(scipy.stats.t.isf(alpha / 2, degrees), rel=1e-6)


@pytest.mark.parametrize("trials", [1, 6, 368, 10_000, 10_000_001])
@pytest.mark.parametrize("probability", [0.01, 0.5, 0.99, 0.999])
def test_binomial_quantiles_equal_scipys(trials, probability):
    for level in (0.025, 0.975):
        assert binomial_quantile(trials, probability, level) == scipy.stats.binom.ppf(level, trials, probability)


def test_the_t_interval_equals_scipys():
    values = np.array([3.0, 4.5, 2.0, 7.0])
    estimate, expected = t_interval(values), scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected)
    assert estimate.approximate


@pytest.mark.parametrize(("bursts", "share"), [(5, 0.2), (5, 0.02), (10, 0.1), (40, 0.05)])
def test_bursty_timeouts_are_covered_only_once_widened(bursts, share):
    rng, truth, covered = np.random.default_rng(1), 0.95 * (1 - share), []
    for _ in range(TRIALS):
        unloaded = rng.binomial(10, 0.95, 1000) / 10
        queries = np.concatenate([rng.permutation(1000) for _ in range(10)])
        delivered = unloaded[queries] * ~stalls(rng, len(queries), bursts, share)
        plain = bounded_mean(Units(np.bincount(queries, delivered) / 10, np.ones(1000)))
        wide = widened(plain, time_reach(by_block(delivered - unloaded[queries]), np.full((1, BLOCKS), 1000)))
        covered.append([estimate.low <= truth <= estimate.high for estimate in (plain, wide)])
    alone, with_time = np.mean(covered, axis=0)
    assert alone < 0.8
    assert with_time >= 0.94


@pytest.mark.parametrize("share", [0.03, 0.3, 1])
def test_a_service_that_fails_only_in_its_last_part_of_a_pass_is_covered(share):
    """The queries that are asked twice are then the worst, though chance chose them."""
    rng, covered = np.random.default_rng(3), []
    for _ in range(TRIALS):
        queries = np.concatenate([rng.permutation(1000), rng.permutation(1000)[:100]])
        lost = 1.0 * ((np.arange(1100) >= 1000) & (rng.random(1100) < share))
        requests = np.bincount(queries).astype(float)
        plain = bounded_mean(Units(1 - np.bincount(queries, lost) / requests, requests, True))
        wide = widened(plain, time_reach(by_block(-lost), np.full((1, BLOCKS), 110)))
        covered.append(wide.low <= 1 - share / 11 <= wide.high)
    assert np.mean(covered) >= 0.94


@pytest.mark.parametrize(("bursts", "share"), [(5, 0.2), (10, 0.02), (40, 0.05)])
def test_the_share_of_failures_is_covered(bursts, share):
    rng = np.random.default_rng(2)
    counts = np.full((1, BLOCKS), 1000)
    estimates = [share_over_time(by_block(stalls(rng, 10_000, bursts, share)), counts) for _ in range(TRIALS)]
    assert np.mean([estimate.low <= share <= estimate.high for estimate in estimates]) >= 0.94


def test_repeats_that_disagree_widen_more_than_their_blocks_do():
    sums, counts = np.repeat([[0.0], [5], [10]], BLOCKS, axis=1), np.full((3, BLOCKS), 100)
    assert time_reach(sums, counts) >= t_interval(np.array([0, 0.05, 0.1])).high - 0.05 - 1e-12
    assert time_reach(sums, counts) > 3 * time_reach(sums.reshape(1, -1), counts.reshape(1, -1))


@given(
    st.lists(st.floats(0, 2**30, width=32).map(abs) | st.just(np.inf), min_size=1, max_size=60),
    st.sampled_from([1, 50, 90, 99, 99.9]),
)
def test_a_percentile_is_a_raw_sample_with_failures_last(values, percent):
    expected = sorted(values)[int(np.ceil(round(len(values) * percent / 100, 9))) - 1]
    estimate = samples(values).percentile(percent)
    assert estimate.failed == (expected == np.inf)
    assert estimate.value == (None if estimate.failed else pytest.approx(expected, rel=1e-6))
    in_order = [estimate.low or 0, expected * (1 + 1e-6) + 1e-30, np.inf]
    assert in_order == sorted(in_order)
    assert estimate.high is None or estimate.high >= estimate.value


@pytest.mark.parametrize("percent", [50, 99])
def test_percentiles_of_independent_latencies_are_covered(percent):
    rng, truth = np.random.default_rng(3), -np.log(1 - percent / 100)
    estimates = [samples(rng.exponential(size=2000)).percentile(percent) for _ in range(TRIALS)]
    assert np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) >= 0.94


@pytest.mark.parametrize("percent", [50, 99])
def test_percentiles_of_latencies_that_drift_are_covered(percent):
    rng, truth = np.random.default_rng(4), np.exp(scipy.stats.norm.ppf(percent / 100) * np.sqrt(1.25))

    def draw():
        return np.exp(rng.normal(size=5000) + np.repeat(rng.normal(0, 0.5, 25), 200))

    estimates = [samples(draw()).percentile(percent) for _ in range(TRIALS)]
    assert np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) >= 0.94


@pytest.mark.parametrize(("percent", "needed"), [(50, 6), (99, 368), (99.9, 3688)])
def test_too_few_samples_say_how_many_are_needed(percent, needed):
    assert samples_needed(percent) == needed
    few, enough = (samples(np.ones(count)).percentile(percent) for count in (needed - 1, needed))
    assert (few.value, few.high, few.samples_needed) == (1, None, needed)
    assert (enough.low, enough.high, enough.samples_needed) == (1, 1, None)


def test_one_failure_leaves_no_mean_and_no_maximum():
    failed, whole = samples([1, 2, 3, np.inf]), samples([1, 2, 3])
    assert (failed.mean().value, failed.maximum().value, failed.percentile(50).value) == (None, None, 2)
    assert (whole.mean().value, whole.maximum().value) == (2, 3)
