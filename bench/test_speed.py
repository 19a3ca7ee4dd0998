"""Time every contender on every case, and check its answer."""

import time
from functools import lru_cache

import numpy as np
import pytest
import torch

from .suites import SUITES

CASES = {(suite, case.name): case for suite, module in SUITES.items() for case in module.CASES}
PAUSE = 0.15  # seconds for the last contender's threads to stop spinning
BUDGET = 0.25  # seconds of timed calls, where they are short


@lru_cache(maxsize=1)
def built(key):
    """The job, and the seconds it takes to read its inputs once."""
    torch.manual_seed(0)
    job = CASES[key].build()
    time.sleep(PAUSE)
    return job, min(seconds(lambda: [t.detach().sum() for t in job.inputs])[0] for _ in range(7))


def seconds(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


@pytest.mark.parametrize(
    "key, contender",
    [
        pytest.param(key, name, id=f"{key[0]}: {key[1]}: {name}")
        for key, case in CASES.items()
        for name in case.contenders
    ],
)
def test_speed(benchmark, rows, key, contender):
    case, ours = CASES[key], contender.startswith("tlr")
    job, read = built(key)
    call = case.contenders[contender](job.data)
    row = {"case": case.name, "contender": contender, "device": case.device, "read_ms": f"{read * 1e3:.4g}"}
    time.sleep(PAUSE)
    try:
        first, result = seconds(call)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        assert not ours
        rows[key[0]].append(row | {"best_ms": "", "median_ms": "", "error": "raises"})
        pytest.skip("the peer raises")
    error = job.error(result)
    assert not ours or error <= (case.tolerance[contender] if isinstance(case.tolerance, dict) else case.tolerance)

    estimate = seconds(call)[0] if ours or first < BUDGET else first  # our first call may compile
    benchmark.group = f"{key[0]}: {case.name}"
    benchmark.pedantic(call, rounds=max(1 + (estimate < 4 * BUDGET), int(BUDGET / estimate)))
    stats = benchmark.stats.stats
    best = min(stats.min, estimate)
    rows[key[0]].append(
        row | {"best_ms": f"{best * 1e3:.4g}", "median_ms": f"{stats.median * 1e3:.4g}", "error": f"{error:.1e}"}
    )
