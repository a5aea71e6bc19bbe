import os

import pytest


@pytest.fixture(params=range(int(os.environ.get("FUZZ_ROUNDS", "1"))))
def seed(request):
    """The first of a test's seeds. `FUZZ_ROUNDS=100 pytest tests/robustness` searches a hundred times as far."""
    return 1_000 * request.param
