"""Write a row to `bench/results` for each measurement, as soon as it is made."""

from collections import defaultdict

import pytest

from . import results


@pytest.fixture(scope="session")
def record():
    """`record(suite, row)`."""
    rows = defaultdict(list)

    def add(suite, row):
        rows[suite].append(row)
        results.update(suite, rows[suite])

    return add
