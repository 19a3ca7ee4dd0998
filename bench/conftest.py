"""Collect a row for each measurement, and write them to `bench/results` at the end of the run."""

from collections import defaultdict

import pytest

from . import results


@pytest.fixture(scope="session")
def rows():
    found = defaultdict(list)
    yield found
    for name, new in found.items():
        results.update(name, new)
