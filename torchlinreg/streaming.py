"""`Accumulator`: a fit of data that comes in pieces, or lies on several machines."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from . import derivatives, plans
from .arguments import NAN_POLICIES, check_choice, to_problem, to_tensors
from .inputs import ArrayLike, Names, column_names, pick_columns
from .memory import check_room
from .model import LinearModel
from .problem import Omit, Problem
from .solvers import ladder, triangles
from .solvers.stream import Stream, plan_pooling, solve_stream
from .summaries import Triangle
from .transforms import never_compiled, refuse_tracing

STATE_FORMAT_VERSION = 1


class _Layout(NamedTuple):
    """What all the pieces must have in common."""

    batch: tuple[int, ...]
    features: int
    targets: int | None  # None if y has no axis of targets

    def __str__(self) -> str:
        y = "no axis of targets" if self.targets is None else f"{self.targets} targets"
        return f"batch {self.batch}, {self.features} features and {y}"


class _Contents(NamedTuple):
    layout: _Layout
    names: Names | None
    device: torch.device
    double: bool  # whether the results are float64
    cutoff: float
    stream: Stream

    def total(self, apart: bool) -> Triangle:
        rows = self.stream.total()
        if apart == self.stream.apart:
            return rows
        positions = torch.arange(len(rows.weight) * (self.layout.targets or 1), device=self.device)
        return triangles.target_by_target(rows, self.layout.features, positions)

    def holding(self, rows: Triangle, apart: bool) -> "_Contents":
        stream = Stream(self.layout.features, apart).with_triangle(rows)
        return self._replace(stream=stream, device=rows.weight.device)


class Accumulator:
    """Fit data that comes in pieces, keeping O(D²) numbers a problem and only a few recent rows.

    `fit()` minimises what `torchlinreg.fit` would on all the rows so far, and is as accurate.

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
        self._contents: _Contents | None = None

    @never_compiled
    def update(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike = None) -> Self:
        """Add rows: `X` (B, N, D), `y` (B, N) or (B, N, K) and `weights` (B, N). Only N may vary.

        A piece that is refused leaves the accumulator as it was.
        """
        held = self._contents
        names = None if isinstance(X, Tensor) else column_names(X)
        if held and names:
            X = pick_columns(X, held.names)
        X, y, weights = to_tensors(X, y, weights)
        if held and (pool := held.stream.pool) and (held.names or not names):
            cutoff = held.cutoff

            def plan() -> plans.Plan | None:
                problem = self._checked(X, y, weights)[0]
                is_plain = problem.cutoff <= cutoff and not (problem.omit and problem.targets > 1)
                return plan_pooling(problem) if is_plain else None

            settings = "stream", held.layout, held.device, cutoff, self.intercept, self.nan_policy
            if (moments := plans.run((X, y, weights), settings, plan, pool.moments)) is not None:
                self._contents = _Contents(*held[:-1], held.stream.with_pool(moments, pool.backend))
                return self
        problem, layout = self._checked(X, y, weights)
        double = problem.dtype is torch.float64
        held = held or _Contents(layout, names, problem.device, double, problem.cutoff, Stream(problem.features, False))
        if problem.omit and problem.targets > 1:
            if not held.stream.apart and problem.y.isnan().any():
                held = (
                    held.holding(held.total(True), True)
                    if self._contents
                    else held._replace(stream=Stream(problem.features, True))
                )
            problem.omit = problem.omit if held.stream.apart else Omit.IN_X
        self._contents = _Contents(
            layout, held.names or names, held.device, held.double or double, max(held.cutoff, problem.cutoff),
            held.stream.with_rows(problem, self.nan_policy),
        )  # fmt: skip
        return self

    @never_compiled
    def merge(self, other: "Accumulator") -> Self:
        """Add all the rows that `other` has seen. `other` does not change, and may be on another device."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an Accumulator, got {type(other).__name__}")
        if (other.intercept, other.nan_policy) != (self.intercept, self.nan_policy):
            raise ValueError(f"other is {other!r}, but this is {self!r}; give both the same intercept and nan_policy")
        mine, theirs = self._contents, other._contents
        if mine is None or theirs is None:
            self._contents = mine or theirs
            return self
        if mine.layout != theirs.layout:
            raise ValueError(f"other has {theirs.layout}, but this has {mine.layout}; give both the same shapes")
        if mine.names and theirs.names and mine.names != theirs.names:
            raise ValueError(
                f"other has the columns {list(theirs.names)}, but this has {list(mine.names)}; "
                "give both the same columns in the same order"
            )
        if theirs.stream.apart and not mine.stream.apart:
            mine = mine.holding(mine.total(True), True)
        rows = triangles.each(lambda field: field.to(mine.device), theirs.total(mine.stream.apart))
        self._contents = mine._replace(
            names=mine.names or theirs.names,
            double=mine.double or theirs.double,
            cutoff=max(mine.cutoff, theirs.cutoff),
            stream=mine.stream.with_triangle(rows),
        )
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
        dist.gather_object(self._on(torch.device("cpu")).state_dict(), states, group=group, group_dst=0)
        outcome = [_merge_states(states) if states else None]
        dist.broadcast_object_list(outcome, group=group, group_src=0)
        if not isinstance(outcome[0], dict):
            raise ValueError(outcome[0])
        device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")
        merged = Accumulator().load_state_dict(outcome[0])
        self._contents = merged._on(self._contents.device if self._contents else device)._contents
        return self

    @never_compiled
    def fit(self, ridge: ArrayLike = 0.0) -> LinearModel:
        """The model of all the rows so far. `ridge` is a number, (B,) or (B, K). More rows may follow."""
        held = self._contents
        if held is None:
            raise ValueError("this accumulator has seen no data; call update(X, y) first")
        (batch, _, targets), rows = held.layout, held.stream.all_rows()
        if rows:
            X, y, weights = rows.X, rows.y, None if rows.weights is None else rows.weights[..., 0]
        else:
            dtype, weights = torch.float64 if held.double else torch.float32, None
            X, y = (
                torch.empty(*batch, 0, n, dtype=dtype, device=held.device)
                for n in (held.layout.features, 1 if targets is None else targets)
            )
        y = y.squeeze(-1) if targets is None else y
        policy = self.nan_policy if rows else "propagate"
        problem, many_targets = to_problem(X, y, weights, ridge, self.intercept, policy, held.cutoff)
        derivatives.refuse(problem, "Accumulator.fit")
        solution = ladder.solve(problem, "auto", policy) if rows else solve_stream(problem, held.stream, batch)
        return LinearModel(solution, many_targets, held.names)

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """The settings and the statistic, as tensors and plain values that `torch.load` reads by default."""
        state = {"format_version": STATE_FORMAT_VERSION, "intercept": self.intercept, "nan_policy": self.nan_policy}
        if held := self._contents:
            rows = triangles.each(lambda field: field.clone(memory_format=torch.contiguous_format), held.stream.total())
            state |= held.layout._asdict() | rows._asdict()
            state |= dict(feature_names=held.names, double=held.double, cutoff=held.cutoff, apart=held.stream.apart)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        """Replace the settings and the contents with those of `state`, on the device of its tensors."""
        if not isinstance(state, dict) or not {"format_version", "intercept", "nan_policy"} <= state.keys():
            raise ValueError("state is not an accumulator's; pass what Accumulator.state_dict() returned")
        refuse_tracing("Accumulator.load_state_dict", *state.values())
        if state["format_version"] > STATE_FORMAT_VERSION:
            raise ValueError(
                f"state was saved in format {state['format_version']}, and this torchlinreg "
                f"reads formats up to {STATE_FORMAT_VERSION}; upgrade torchlinreg"
            )
        loaded = Accumulator(state["intercept"], state["nan_policy"])
        if len(state) > 3:
            loaded._contents = _read_contents(state)
        self.__dict__.update(loaded.__dict__)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        contents = f"with {self._contents.layout}" if self._contents else "empty"
        return f"<Accumulator(intercept={self.intercept}, nan_policy={self.nan_policy!r}), {contents}>"

    def _checked(self, X: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Problem, _Layout]:
        problem, many_targets = to_problem(X, y, weights, 0.0, self.intercept, self.nan_policy)
        derivatives.refuse(problem, "Accumulator.update")
        held, layout = (
            self._contents,
            _Layout(problem.batch, problem.features, problem.targets if many_targets else None),
        )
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

    def _on(self, device: torch.device) -> "Accumulator":
        moved = Accumulator(self.intercept, self.nan_policy)
        if held := self._contents:
            moved._contents = held.holding(
                triangles.each(lambda t: t.to(device), held.stream.total()), held.stream.apart
            )
        return moved


def _read_contents(state: dict[str, Any]) -> _Contents:
    keys = *_Layout._fields, *Triangle._fields, "feature_names", "double", "cutoff", "apart"
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"state lacks {missing}; pass all that Accumulator.state_dict() returned")
    layout = _Layout(tuple(state["batch"]), state["features"], state["targets"])
    rows = Triangle(*(state[name].detach().clone() for name in Triangle._fields))
    targets = 1 if layout.targets is None else layout.targets
    count, own = (math.prod(layout.batch) * targets, 1) if state["apart"] else (math.prod(layout.batch), targets)
    like = triangles.empty((count,), layout.features, own, torch.device("meta"))
    like = like._replace(factor=like.factor[:, : rows.factor.shape[-2]])  # few rows make a short factor
    for name, found, wanted in zip(Triangle._fields, rows, like, strict=True):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(
                f"state[{name!r}] is {found.dtype} {tuple(found.shape)}, not {wanted.dtype} {tuple(wanted.shape)}; "
                "pass the state as Accumulator.state_dict() returned it"
            )
    stream = Stream(layout.features, state["apart"]).with_triangle(rows)
    return _Contents(layout, state["feature_names"], rows.weight.device, state["double"], state["cutoff"], stream)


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
