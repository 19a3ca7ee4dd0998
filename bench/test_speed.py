"""Time every contender on every case, and check its answer."""

import time
from functools import cache, lru_cache
from statistics import median

import numpy as np
import pytest
import torch

from torchlinreg.kernels import CUDA_SWITCH

from .cases import SHRINK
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
    return job, min(seconds(lambda: [t.detach().sum() for t in job.inputs], CASES[key].device)[0] for _ in range(7))


def seconds(call, device):
    """On a GPU the time is from idle to idle, and so includes what the host takes to launch."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return time.perf_counter() - start, result


@cache
def copy_rate():
    """The bytes that the GPU reads and writes in a second, while it copies a gigabyte."""
    source, target = torch.randn(2, 2**28 // SHRINK, device="cuda")
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), "cuda")[0] for _ in range(20))


@pytest.mark.parametrize(
    "key, contender",
    [
        pytest.param(key, name, id=f"{key[0]}: {key[1]}: {name}")
        for key, case in CASES.items()
        for name in case.contenders
    ],
)
def test_speed(benchmark, record, monkeypatch, key, contender):
    case, ours = CASES[key], contender.startswith("tlr")
    if case.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setenv(CUDA_SWITCH, "portable" if contender == "tlr portable" else "triton")
    job, read = built(key)
    call = case.contenders[contender](job.data)
    row = {"case": case.name, "contender": contender, "device": case.device, "read_ms": f"{read * 1e3:.4g}"}
    if case.device == "cuda":
        row |= {"gb_per_s": "", "copy_gb_per_s": f"{copy_rate() / 1e9:.4g}"}
    time.sleep(PAUSE)
    try:
        first, result = seconds(call, case.device)
    except (torch.linalg.LinAlgError, np.linalg.LinAlgError):
        assert not ours
        record(key[0], row | {"best_ms": "", "median_ms": "", "error": "raises"})
        pytest.skip("the peer raises")
    error = job.error(result)
    assert not ours or error <= (case.tolerance[contender] if isinstance(case.tolerance, dict) else case.tolerance)

    estimate = seconds(call, case.device)[0] if ours or first < BUDGET else first  # our first call may compile
    benchmark.group = f"{key[0]}: {case.name}"
    rounds, times = max(1 + (estimate < 4 * BUDGET), int(BUDGET / estimate)), []
    benchmark.pedantic(lambda: times.append(seconds(call, case.device)[0]), rounds=rounds)
    best = min(*times, estimate)
    if case.device == "cuda":
        row["gb_per_s"] = f"{sum(t.nbytes for t in job.inputs) / best / 1e9:.4g}"
    record(
        key[0],
        row | {"best_ms": f"{best * 1e3:.4g}", "median_ms": f"{median(times) * 1e3:.4g}", "error": f"{error:.1e}"},
    )
