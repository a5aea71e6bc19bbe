import os
import resource
import signal
import sys

import psutil
import pytest

# Before a database's client can start gRPC with fork handlers, which would crash a server started as another user.
import recallbench.v1  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests out of the user's cache, and the user's secrets out of tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECALLBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RECALLBENCH_TOKEN", raising=False)
        patch.delenv("RECALLBENCH_CONNECT", raising=False)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


def fail_skip_in_ci(report):
    """CI installs everything, so a skip there means that something went untested."""
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"Skipped, which CI does not allow: {report.longrepr}"
    return report


def pytest_configure():
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    # A background job or `nohup` ignores these, and every command that a test starts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    # Both the deadline and this check read the clock, and so would fail on a busy machine.
    untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    settings.register_profile("seeded", derandomize=True, database=None, max_examples=60, **untimed)
    settings.load_profile("seeded")
    # Hypothesis also draws literals from whichever of our modules are imported, so the examples would depend on
    # which tests ran earlier in the process. It has no setting for that.
    providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(scope="module")
def capped_memory():
    """Believing a header's count then raises MemoryError, where it would have swapped. Only Linux enforces this."""
    if sys.platform != "linux":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 4 * 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)
