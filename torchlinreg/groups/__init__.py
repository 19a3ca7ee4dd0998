"""The model of `fit_groups`, whose methods take the label of each row."""

import datetime
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..inputs.axes import Axes, Axis
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.labels import LabelTable, Locator, as_integers, as_shown, dense_table, encode, look_up
from ..model import LinearModel
from ..problem import Problem
from ..problem.membership import Groups
from ..problem.solution import Solution
from ..runtime.transforms import is_traced, never_compiled, to_numpy


class GroupModel(LinearModel):
    """One regression for each of G labels. `torchlinreg.fit_groups` returns it.

    Its methods take the label of each row. One group's model, such as `model[0]`, needs none.
    """

    _TENSORS = (*LinearModel._TENSORS, "_label_positions")
    _CONTEXT = (*LinearModel._CONTEXT, "_table")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, labels: np.ndarray) -> None:
        super().__init__(solution, many_targets, axes)
        self._table, self._label_positions = LabelTable(labels), torch.arange(len(labels), device=self.coef.device)

    @property
    def labels(self) -> Any:
        """The label of each fit: a NumPy array of `batch_shape`. With several keys, each is a tuple."""
        return as_shown(self._table.values[to_numpy(self._label_positions)])

    @property
    def loc(self) -> Locator["GroupModel"]:
        """`model.loc[label]` is that group's model."""
        return Locator(lambda label: self[index_of_label(self._table, self._label_positions, label)])

    def predict(self, X: ArrayLike, groups: ArrayLike = None) -> Tensor:
        """Each row of `X` (N, D) by the fit of its label in `groups` (N,), as (N,) or (N, K)."""
        if groups is None and not self.batch_shape:
            return super().predict(X)
        X, groups = self._aligned(X=X, groups=groups)
        return self._by_group(X, None, None, groups)

    def residuals(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike = None) -> Tensor:
        """`y - predict(X, groups)`, without the rounding of the prediction."""
        if groups is None and not self.batch_shape:
            return super().residuals(X, y)
        return self._by_group(*self._with_groups(X, y, None, groups))

    def mse(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike = None,
        *,
        weights: ArrayLike = None,
        nan_policy: str = "raise",
    ) -> Tensor:
        """Each group's weighted mean squared error, shaped like `intercept`; NaN for one with no rows here."""
        if groups is None and not self.batch_shape:
            return super().mse(X, y, weights=weights, nan_policy=nan_policy)
        return self._by_group(*self._with_groups(X, y, weights, groups), "mse", nan_policy)

    def r2(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike = None,
        *,
        weights: ArrayLike = None,
        nan_policy: str = "raise",
    ) -> Tensor:
        """Each group's R², about its own mean, shaped like `intercept`."""
        if groups is None and not self.batch_shape:
            return super().r2(X, y, weights=weights, nan_policy=nan_policy)
        return self._by_group(*self._with_groups(X, y, weights, groups), "r2", nan_policy)

    def __getitem__(self, index: Any) -> Self:
        refuse_label(index, "model")
        return super().__getitem__(index)

    def __repr__(self) -> str:
        labels = np.array2string(
            as_shown(self._flat_labels()).reshape(self.batch_shape), threshold=8, separator=", ", max_line_width=1000
        )
        return super().__repr__().replace(",\n", f",\n  labels={labels},\n", 1)

    def __getstate__(self) -> dict[str, Any]:
        own = torch.arange(self.batch_shape.numel(), device=self.coef.device).reshape(self.batch_shape)
        return super().__getstate__() | {"label_positions": own, "labels": LabelTable(self._flat_labels()).to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._table = LabelTable.from_state(state["labels"])

    def _with_groups(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, groups: ArrayLike
    ) -> tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike]:
        X, y, weights, groups = self._aligned(X=X, y=y, weights=weights, groups=groups)
        return X, to_tensor("y", y) if y is None else y, weights, groups

    def _frame_index(self) -> Any:
        return LabelTable(self._flat_labels()).to_index()

    def _flat_labels(self) -> np.ndarray:
        return self._table.values[to_numpy(self._label_positions.flatten())]

    def _fit_axes(self) -> Axes:
        return self._axes._replace(batch=(Axis(None, self.labels),)) if len(self.batch_shape) == 1 else self._axes

    def _flat(self) -> "GroupModel":
        """With one batch dimension."""
        if (dims := self._level.ndim - 2) == 1:
            return self
        self._stored_predictor()  # which checks the shapes
        return self._map(lambda t: t.reshape(self.batch_shape.numel(), *t.shape[dims:]))

    @cached_property
    def _dense_table(self) -> tuple[int, Tensor] | None:
        found = dense_table(self._flat_labels())
        return found and (found[0], found[1].to(self.coef.device))

    @never_compiled
    def _by_group(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, groups: ArrayLike,
        score: str | None = None, nan_policy: str = "propagate",
    ) -> Tensor:  # fmt: skip
        """`_apply`, with the fit of each row's label."""
        problem = self._problem(X, y, weights, nan_policy)
        if groups is None:
            raise TypeError("groups is missing; pass the label of each row, or pick one group's model, as in model[0]")
        refuse_batch(problem)
        flat, result = self._flat(), None
        labels = None if is_traced() else as_integers(groups)
        if labels is not None and labels.shape == (problem.rows,) and self._dense_table:
            with suppress(IndexError):  # `_look_up` names the unknown label
                result = flat._apply(problem, score, nan_policy, Groups(labels.to(problem.device), *self._dense_table))
        if result is None:
            result = flat._apply(problem, score, nan_policy, self._look_up(groups, problem))
        return result.reshape(self.intercept.shape) if score and flat is not self else result

    def _look_up(self, groups: ArrayLike, problem: Problem) -> Groups:
        """For labels of any kind."""
        labels, codes = encode("groups", groups, problem.rows, problem.device)
        positions = look_up(labels, self._flat_labels())
        if len(unknown := labels[positions < 0]):
            shown = np.array2string(as_shown(unknown[:5]), separator=", ")
            raise ValueError(
                f"groups holds {len(unknown)} unknown label(s) that the model has no fit for, first {shown}; "
                "keep only the rows whose label is in model.labels"
            )
        return Groups(codes.contiguous(), 0, torch.from_numpy(positions).to(codes.device))


def index_of_label(table: LabelTable, positions: Tensor, label: Any) -> tuple[Any, ...]:
    """Where the fit of a label lies in a batch, given the `positions` of the fits' labels in the `table`.

    If the label has the same place in each row of the batch, those are all meant.
    """
    found = np.atleast_1d(to_numpy(positions) == table.position(label))
    if not found.any():
        raise KeyError(f"the label {label!r} is not among those that have been picked")
    if not positions.ndim:
        raise TypeError("this is one group's already, so there is nothing for loc to pick")
    *leading, last = map(int, np.unravel_index(found.argmax(), found.shape))
    return (..., last) if found[..., last].all() else (*leading, last)


def refuse_label(index: Any, what: str) -> None:
    """For an index of something that has `loc`."""
    items = index if isinstance(index, tuple | list) else (index,)
    items = [end for item in items for end in ((item.start, item.stop) if isinstance(item, slice) else (item,))]
    if labels := [item for item in items if isinstance(item, str | float | datetime.date | np.datetime64)]:
        label = labels[0] if isinstance(index, list | slice) else index
        raise TypeError(f"{what}[...] takes positions, got {index!r}; for a label use {what}.loc[{label!r}]")


def refuse_batch(problem: Problem) -> None:
    if problem.batch:
        raise ValueError(
            f"X, y and weights have the batch dimensions {problem.batch}, but groups label the rows of one table; "
            "pass X as (N, D), and tell the problems apart by their labels"
        )
