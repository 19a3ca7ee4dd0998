"""How a benchmark is described. Each module of `bench.suites` has a list `CASES`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

# The data of the benchmarks that a GPU runs is this many times smaller than usual.
SHRINK = int(os.environ.get("BENCH_SHRINK", 1))


class Floor(NamedTuple):
    """The speed that `ours` must reach, as a multiple of the fastest of `peers`.

    A peer is named by the start of its name. Cases with equal floors pool in a geometric mean.
    """

    label: str
    ours: str
    peers: tuple[str, ...]
    ratio: float


class Job(NamedTuple):
    """A case's data, built."""

    inputs: list[Tensor]  # what any contender must read once
    error: Callable[[Any], float]  # of a contender's result
    data: Any


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Job]
    # name -> a function that takes the job's data, prepares untimed, and returns the call to time.
    # The names of ours start with "tlr".
    contenders: dict[str, Callable[[Any], Callable[[], Any]]]
    tolerance: float | dict[str, float]  # on the error of ours, or of each of them
    floors: list[Floor] = field(default_factory=list)
    device: str = "cpu"
