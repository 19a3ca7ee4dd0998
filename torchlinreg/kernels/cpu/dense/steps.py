"""Run a dense kernel: phases, each of some steps `(dense, work, state, problem, step, refinement)`.

Either a thread takes whole problems, or all threads take the steps of one problem in order. Then a
step waits for the phases before its own. Those steps have been claimed already, so the wait ends.
"""

import sys

from numba import types

from ..simd.job import PROGRESS
from ..simd.places import locate
from ..simd.stage import call_at, stage
from ..simd.vector import Integers, Vectors, fetch_add, integers, load_count, vectors
from .record import FACTORED, FLAGS, Dense

_give_way = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())
# After so many looks, the thread that is waited for may need this core.
SPINS = 1000


@stage
def wait_for(counter: Integers, count: int) -> None:
    looks = 0
    while load_count(counter) < count:
        looks += 1
        if looks > SPINS:
            _give_way()


@stage
def run_steps(dense: Dense, work: Vectors, task: int, fresh: bool) -> None:
    """A task is one step, or `task_size` consecutive problems."""
    job, phase = dense.job, integers(dense.phases)
    state = vectors(dense.shared) if dense.shared else work + dense.at_state
    flags = integers(state)
    if dense.shared:
        problem, step = divmod(task, dense.steps)
        while step >= phase[1]:
            step, phase = step - phase[1], phase + 3
        wait_for(integers(job) + PROGRESS, task - step)
        for flag in range(0 if task % dense.steps else FACTORED + 1 if task else FLAGS):
            flags[flag] = 0
        if not phase[2] or flags[phase[2]]:
            locate(job, work, problem, 0)
            call_at(phase[0], (dense, work, state, problem, step, phase[2]))
        fetch_add(integers(job) + PROGRESS, 1)
        return
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        for flag in range(FLAGS if fresh else FACTORED + 1):
            flags[flag] = 0
        locate(job, work, problem, 0)
        for i in range(0, 3 * dense.phase_count, 3):
            for step in range(phase[i + 1] if not phase[i + 2] or flags[phase[i + 2]] else 0):
                call_at(phase[i], (dense, work, state, problem, step, phase[i + 2]))
        fresh = False
