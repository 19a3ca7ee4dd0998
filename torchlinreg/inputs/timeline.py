"""The group and the time of each row of a long table, and the order and the windows that follow from them."""

import math
import sys
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .labels import LabelTable

_INT64 = torch.iinfo(torch.int64)


class Sorted(NamedTuple):
    """The rows group after group. Within a group they go by time, and then by their place in the table."""

    rows: Tensor  # (N,), which row of the table each is
    codes: Tensor  # (N,), their groups
    times: Tensor | None
    ranks: Tensor | None  # with groups: where each would be if all rows went by time alone


class Timeline:
    """It can be compared and hashed, as a pytree's context must. Its results lie on the device of its tensors.

    Attributes:
        labels: those of the groups, or None if all rows are one series.
        codes: (N,), each row's position in `labels`, or zeros.
        times: (N,) int64 or float64, or None if the rows of each group are in order.
    """

    def __init__(self, labels: LabelTable | None, codes: Tensor, times: Tensor | None) -> None:
        self.labels, self.codes, self.times = labels, codes, times

    def __getitem__(self, rows: slice | Tensor) -> "Timeline":
        return Timeline(self.labels, self.codes[rows], None if self.times is None else self.times[rows])

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Timeline):
            return self is other
        pairs = (self.codes, other.codes), (self.times, other.times)
        same = (a is b if a is None or b is None else a.equal(b.to(a.device)) for a, b in pairs)
        return self.labels == other.labels and all(same)

    def __hash__(self) -> int:
        return len(self.codes)

    def to_state(self) -> dict[str, Any]:
        tensors = {"codes": self.codes, "times": self.times}
        state = {name: None if t is None else t.to("cpu", copy=True) for name, t in tensors.items()}
        return state | {"labels": self.labels and self.labels.to_state()}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Timeline":
        return Timeline(state["labels"] and LabelTable.from_state(state["labels"]), state["codes"], state["times"])

    def lagged(self, lag: int) -> Tensor:
        """(N,): for each row, the entry that lies `lag` rows or distinct times earlier in its group, or -1."""
        if not lag:
            return self._places()
        (rows, codes, *_), ends, lag = self.sorted, self.ends_of_times(), min(lag, len(self.codes))
        if self.times is None:
            found = ends - lag
        else:
            moments = pad((ends[1:] != ends[:-1]).cumsum(0), (1, 0))[: len(ends)]
            found = torch.searchsorted(moments, moments - lag, right=True) - 1
        known = found.clamp(min=0)
        return self.by_row(rows[known].where((found >= 0) & (codes[known] == codes), -1))

    def latest(self) -> Tensor:
        """The last row of each group that has any, in the order of the labels."""
        rows, codes, *_ = self.sorted
        return rows[pad(codes[1:] != codes[:-1], (0, 1), value=True)[: len(rows)]]

    @cached_property
    def sorted(self) -> Sorted:
        rows, codes, times = self._places(), self.codes, self.times
        if times is not None:
            times, rows = _sort(times)
        if self.labels is None:
            return Sorted(rows, codes, times, None)
        narrow = torch.int16 if len(self.labels.values) <= torch.iinfo(torch.int16).max else torch.int64
        codes, ranks = _sort(codes.to(narrow).index_select(0, rows))
        return Sorted(
            rows.index_select(0, ranks), codes, None if times is None else times.index_select(0, ranks), ranks
        )

    def by_row(self, values: Tensor) -> Tensor:
        """From the order of `sorted` to that of the table."""
        return torch.empty_like(values).index_copy_(0, self.sorted.rows, values)

    def ends_of_times(self) -> Tensor:
        """For each of the `sorted` rows, the position among them of the last with its group and time."""
        _, codes, times, _ = self.sorted
        if times is None:
            return self._places()
        goes_on = pad((codes[1:] == codes[:-1]) & (times[1:] == times[:-1]), (0, 1))[: len(codes)]
        return self._places().masked_fill_(goes_on, len(codes)).flip(0).cummin(0).values.flip(0)

    def starts(self, window: int | None, span: Fraction | None) -> Tensor:
        """For each of the `sorted` rows, the position among them of the first row of its window."""
        (_, codes, times, ranks), places = self.sorted, self._places()
        if span is None or times is None:
            starts = (places * pad(codes[1:] != codes[:-1], (1, 0))[: len(codes)]).cummax(0).values
            return starts if window is None else starts.maximum(places - (min(window, len(codes)) - 1))
        if ranks is None:
            return torch.searchsorted(times, _earliest(times, span))
        # A row's group and its rank among all times make one integer, and those ascend.
        times, groups = torch.empty_like(times).index_copy_(0, ranks, times), codes.long() * len(codes)
        first_ranks = torch.searchsorted(times, _earliest(times, span)).index_select(0, ranks)
        return torch.searchsorted(groups + ranks, groups + first_ranks)

    def _places(self) -> Tensor:
        return torch.arange(len(self.codes), device=self.codes.device)


def _sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort. On the CPU it costs next to nothing to see whether one is needed."""
    if keys.is_cpu and bool((keys[1:] >= keys[:-1]).all()):
        return keys, torch.arange(len(keys), device=keys.device)
    return keys.sort(stable=True)


def _earliest(times: Tensor, span: Fraction) -> Tensor:
    """The least number of their dtype in (time - span, time]."""
    if times.is_floating_point():
        before = times - float(min(span, Fraction(sys.float_info.max)))
        return before.nextafter(times)
    reach = min(math.ceil(span) - 1, _INT64.max - _INT64.min)
    for step in reach // 2, reach // 2, reach % 2:  # each fits into int64
        times = times.clamp(min=_INT64.min + step) - step
    return times
