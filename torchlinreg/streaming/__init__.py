"""`Accumulator`: a fit of data that comes in pieces, or lies on several machines."""

import numbers
import os
import threading
from typing import Any, Self

import numpy as np
import torch

from .. import derivatives
from ..inference.streams import summarize_contents
from ..inference.summary import Summary
from ..inputs.alignment import align
from ..inputs.arguments import NAN_POLICIES, check_choice, to_problem
from ..inputs.axes import NO_AXES
from ..inputs.containers import ArrayLike
from ..inputs.memory import check_room
from ..model import LinearModel
from ..model.storage import FORMAT_VERSION, check_format
from ..problem import Problem
from ..runtime.devices import CPU
from ..runtime.host import KeptOnHost
from ..runtime.transforms import never_compiled, refuse_tracing
from ..solvers.streams.contents import Contents, Layout
from ..solvers.streams.precision import Precision
from .fitting import fit_contents


class Accumulator(KeptOnHost):
    """Fit data that comes in pieces, keeping O(D²) numbers a problem and only a few recent rows.

    `fit()` minimises what `torchlinreg.fit` would on all the rows so far, and is as accurate.
    Threads may share an accumulator; their updates take turns.

    Args:
        intercept: whether to fit one.
        nan_policy: as for `torchlinreg.fit`. "raise" refuses the piece that holds the NaN.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> accumulator = tlr.Accumulator()
        >>> for X in torch.arange(12.0).reshape(3, 4, 1):
        ...     _ = accumulator.update(X, 2 * X[:, 0] + 1)
        >>> model = accumulator.fit()
        >>> model.coef, model.n_rows
        (tensor([2.]), tensor(12))
    """

    def __init__(self, intercept: bool = True, nan_policy: str = "raise") -> None:
        check_choice("nan_policy", nan_policy, NAN_POLICIES)
        if not isinstance(intercept, bool | np.bool_):
            raise TypeError(f"intercept must be True or False, got {intercept!r}")
        self.intercept, self.nan_policy = bool(intercept), nan_policy
        self._contents: Contents | None = None
        self._locks: dict[int, threading.RLock] = {}

    @never_compiled
    def update(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike = None) -> Self:
        """Add rows: `X` (B, N, D), `y` (B, N) or (B, N, K) and `weights` (B, N). Only N may vary.

        A piece that is refused leaves the accumulator as it was.
        """
        with self._lock:
            held = self._contents
            (X, y, weights), axes, _ = align(held.axes if held else NO_AXES, X=X, y=y, weights=weights)
            piece, layout = self._checked(X, y, weights)
            precision = Precision.of_piece(piece, y)
            if held:
                self._contents = held.with_piece(piece, precision, axes, self.nan_policy)
            else:
                self._contents = Contents.of_piece(piece, precision, layout, axes, self.nan_policy)
        return self

    @never_compiled
    def decay(self, factor: float) -> Self:
        """Multiply the weights of all the rows so far by `factor`, which is above 0 and at most 1."""
        if not isinstance(factor, numbers.Real) or isinstance(factor, bool):
            raise TypeError(f"factor must be a number, got {type(factor).__name__}; for a tensor pass float(factor)")
        if not 0 < float(factor) <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, such as 0.99; got {factor!r}")
        with self._lock:
            self._contents = self._contents and self._contents.decayed(float(factor))
        return self

    @never_compiled
    def merge(self, other: "Accumulator") -> Self:
        """Add all the rows that `other` has seen. `other` does not change, and may be on another device."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an Accumulator, got {type(other).__name__}")
        if (other.intercept, other.nan_policy) != (self.intercept, self.nan_policy):
            raise ValueError(f"other is {other!r}, but this is {self!r}; give both the same intercept and nan_policy")
        with self._lock:
            mine, theirs = self._contents, other._contents
            self._contents = mine.merged(theirs) if mine and theirs else mine or theirs
        return self

    @never_compiled
    def all_reduce(self, group: "torch.distributed.ProcessGroup | None" = None) -> Self:
        """Merge the accumulators of all ranks of a `torch.distributed` group, which all must call it.

        Only the O(D²) statistic travels. One rank merges and all take its result, so they end with
        the same bits, whatever their hardware, and also if they held no rows.
        """
        import torch.distributed as dist

        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("all_reduce needs a process group; call torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ValueError("group does not hold this rank; call all_reduce on the group's own ranks only")
        states: list[Any] | None = [None] * dist.get_world_size(group) if dist.get_rank(group) == 0 else None
        with self._lock:
            held = self._contents
            dist.gather_object(self._state(held and held.to(CPU)), states, group=group, group_dst=0)
            outcome = [_merge_states(states) if states else None]
            dist.broadcast_object_list(outcome, group=group, group_src=0)
            if not isinstance(outcome[0], dict):
                raise ValueError(outcome[0])
            device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")
            merged = Accumulator().load_state_dict(outcome[0])._contents
            self._contents = merged and merged.to(held.device if held else device)
        return self

    @never_compiled
    def fit(
        self,
        ridge: ArrayLike = 0.0,
        *,
        lasso: ArrayLike = 0.0,
        penalty_weights: ArrayLike = None,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        min_rows: int = 1,
    ) -> LinearModel:
        """The model of all the rows so far. The arguments are those of `torchlinreg.fit`. More rows may follow."""
        held, penalties = self._held(), (ridge, lasso, penalty_weights, bounds)
        model, anchor = fit_contents(held, self.intercept, self.nan_policy, *penalties, min_rows)
        with self._lock:
            if self._contents is held:
                self._contents = held._replace(anchor=anchor)
        return model

    @never_compiled
    def summarize(self, ridge: ArrayLike = 0.0) -> Summary:
        """What `torchlinreg.summarize` gives for all the rows so far, with classical errors. More rows may follow.

        Raises:
            ValueError: if rows have decayed, or came from a state that was saved without the sums for a summary.
        """
        return summarize_contents(self._held(), self.intercept, ridge)

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """The settings and the statistic, as tensors and plain values that `torch.load` reads by default."""
        return self._state(self._contents)

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        """Replace the settings and the contents with those of `state`, on the device of its tensors."""
        if not isinstance(state, dict) or not {"format_version", "intercept", "nan_policy"} <= state.keys():
            raise ValueError("state is not an accumulator's; pass what Accumulator.state_dict() returned")
        refuse_tracing("Accumulator.load_state_dict", *state.values())
        check_format(state, "state")
        settings = Accumulator(state["intercept"], state["nan_policy"])
        contents = Contents.from_state(state) if len(state) > 3 else None
        with self._lock:
            self.intercept, self.nan_policy, self._contents = settings.intercept, settings.nan_policy, contents
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._locks = {}
        self.load_state_dict(state)

    def __repr__(self) -> str:
        contents = f"with {self._contents.layout}" if self._contents else "empty"
        return f"<Accumulator(intercept={self.intercept}, nan_policy={self.nan_policy!r}), {contents}>"

    @property
    def _lock(self) -> threading.RLock:
        """Held from reading the contents to replacing them. A forked process has its own: the holder is not there."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())

    def _held(self) -> Contents:
        if (held := self._contents) is None:
            raise ValueError("this accumulator has seen no data; call update(X, y) first")
        return held

    def _state(self, held: Contents | None) -> dict[str, Any]:
        settings = {"format_version": FORMAT_VERSION, "intercept": self.intercept, "nan_policy": self.nan_policy}
        return settings | (held.to_state() if held else {})

    def _checked(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> tuple[Problem, Layout]:
        problem, many_targets = to_problem(X, y, weights, 0.0, self.intercept, self.nan_policy)
        derivatives.refuse(problem, "Accumulator.update")
        held = self._contents
        layout = Layout(problem.batch, problem.features, problem.targets if many_targets else None)
        if held is None:
            size = (
                8 * problem.count * max(1, min(problem.rows, problem.features)) * (problem.features + problem.targets)
            )
            check_room("the statistic", size, problem.device, X=problem.X, y=problem.y, weights=problem.weights)
        elif layout != held.layout:
            raise ValueError(
                f"X and y have {layout}, but the earlier pieces had {held.layout}; only the number of rows may vary"
            )
        elif problem.device != held.device:
            raise ValueError(
                f'X is on {problem.device}, but the earlier pieces on {held.device}; use X.to("{held.device}")'
            )
        return problem, layout


def _merge_states(states: list[dict[str, Any]]) -> dict[str, Any] | str:
    """The merged state, or why there is none: all ranks must hear of that, or they would wait for ever."""
    total = Accumulator().load_state_dict(states[0])
    for rank, state in enumerate(states[1:], 1):
        try:
            total.merge(Accumulator().load_state_dict(state))
        except ValueError as error:
            return f"the accumulator of rank {rank} does not match those before it: {error}"
    return total.state_dict()


torch.serialization.add_safe_globals([Accumulator])
