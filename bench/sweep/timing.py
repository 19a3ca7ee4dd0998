"""Time one of our calls beside its peers."""

import math
import time
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

BUDGET = 0.03  # seconds of calls, of which the best counts
BLAS_IDLE = 0.15  # seconds for which OpenBLAS's threads spin after a call
THREADS = torch.get_num_threads()


class Row(NamedTuple):
    call: str
    case: str
    peer: str
    ours: float
    theirs: float

    @property
    def ratio(self):
        return self.theirs / self.ours

    def __str__(self):
        return f"{self.ratio:7.2f}× {self.call:25}{1e3 * self.ours:9.3f} ms  {self.case}  [{self.peer}]"


def use_threads(count):
    torch.set_num_threads(count)
    ThreadpoolController().select(internal_api="openblas").limit(limits=count)


def best_time(call):
    best, deadline, calls = math.inf, time.perf_counter() + BUDGET, 0
    while calls < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        best, calls = min(best, time.perf_counter() - start), calls + 1
    return best


def race(name, case, ours, peers, is_right):
    """Yield the row against the fastest of the named `peers` for which `is_right(ours(), peer())`, if any."""
    expected, times = ours(), {}
    seconds = best_time(ours)
    for peer, call in peers.items():
        start = time.perf_counter()
        try:
            answer = call()
        except (RuntimeError, np.linalg.LinAlgError):
            continue
        hopeless = time.perf_counter() - start > max(10 * BUDGET, 3 * min(times.values(), default=math.inf))
        if not hopeless and is_right(expected, answer):
            times[peer] = best_time(call)
    if torch.get_num_threads() > 1 and any(not peer.startswith("torch") for peer in peers):
        time.sleep(BLAS_IDLE)
    if times:
        best = min(times, key=times.get)
        yield Row(name, str(case), best, seconds, times[best])
