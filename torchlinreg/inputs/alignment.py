"""Line up labelled arguments with each other, and with the labels that a model or a stream knows.

Columns, targets and problems are put in the order of whoever named them first. Rows must agree as they are.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..runtime.transforms import to_numpy
from .axes import (
    NO_AXES,
    UNLABELLED,
    Axes,
    Axis,
    Role,
    are_placeholders,
    batch_roles,
    keys,
    match_labels,
    noun_for,
    same_labels,
)
from .tables import ArrayLike, axes_of, holds_containers, is_pandas, is_plain, shape_of, take

# pandas' `inferred_type` of an index of times.
_TIMES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "period"}


class Aligned(NamedTuple):
    values: list[ArrayLike]  # the arguments, still in their own containers
    axes: Axes  # all that is known now, but for the rows' labels
    indexes: dict[str, Any]  # the rows' labels, by the argument that has them, such as "y" or, in a list, "y[2]"


def align(known: Axes = NO_AXES, many_targets: bool | None = None, /, **data: ArrayLike) -> Aligned:
    """`data` is X, and any of y and of the arguments with one entry for each row, such as weights.

    Only a model says whether it has `many_targets`. Its results have no labels, so the problems of X must be in
    its order already.
    """
    values = list(data.values())
    if all(map(is_plain, values)):
        return Aligned(values, known, {})
    shapes = {name: shape_of(value) for name, value in data.items()}
    matcher, values = _Matcher(known, keeps_x=many_targets is not None), []
    if many_targets is None:
        many_targets = len(shapes["y"]) >= len(shapes["X"])
    ends = {"X": ("row", "feature"), "y": ("row", "target") if many_targets else ("row",)}
    for name, value in data.items():
        last, shape = ends.get(name, ("row",)), shapes[name]
        if name == "groups" and len(shape) == 2:  # a frame of keys, whose columns `labels.look_up` matches
            if is_pandas(value, "DataFrame"):
                matcher.indexes[name] = value.index
            values.append(value)
            continue
        # A frame of one column in place of a Series is better told by its shape, which the caller checks.
        is_column = len(last) == 1 and shape == (*shapes["X"][-2:-1], 1)
        values.append(value if is_column else matcher.match(name, value, (*batch_roles(len(shape) - len(last)), *last)))
    _check_rows(matcher.indexes, designs=math.prod(shapes["X"][:-2]))
    return Aligned(values, matcher.found(), matcher.indexes)


def match_values(name: str, value: ArrayLike, known: Axes, roles: tuple[Role, ...]) -> ArrayLike:
    """Values for each problem, feature or target, in the order of the `known` labels and without any others."""
    return value if is_plain(value) else _Matcher(known, are_values=True).match(name, value, roles)


def match_ridge(ridge: ArrayLike, known: Axes, batch_dims: int, name: str = "ridge") -> ArrayLike:
    """(B,) or (B, K). One that is labelled by the targets alone serves all problems."""
    if is_plain(ridge):
        return ridge
    dims, axes, targets = len(shape_of(ridge)), axes_of(name, ridge), known.target.labels
    labels = keys(axes[0].labels) if dims == 1 and axes and axes[0].labels is not None else ()
    names_targets = targets and set(keys(targets)) <= set(labels) and not are_placeholders(labels)
    if names_targets and batch_dims and not known.batch:
        return np.asarray(match_values(name, ridge, known, ("target",)))[(None,) * batch_dims]
    return match_values(name, ridge, known, (*batch_roles(batch_dims), "target")[:dims])


def check_time_order(indexes: dict[str, Any], purpose: str, codes: Tensor | None = None) -> None:
    """Refuse an index of times that decreases among the rows of one group.

    `codes` (N,) has each row's group. Without it, those are the labels of a MultiIndex's other levels.
    """
    for name, index in indexes.items():
        if (row := _first_decrease(index, codes)) is not None:
            raise ValueError(
                f"the time index of {name} decreases at row {row}, but {purpose} needs the rows in "
                "order of time; sort all arguments by it, as with sort_index(), or pass plain arrays to keep this order"
            )


def _first_decrease(index: Any, groups: Tensor | None) -> int | None:
    levels = getattr(index, "levels", [index])
    # xarray has an index of its own for the calendars of climate models.
    timed = [getattr(level, "inferred_type", None) in _TIMES or hasattr(level, "calendar") for level in levels]
    if not any(timed) or (times := index.get_level_values(timed.index(True))).is_monotonic_increasing:
        return None
    others = [codes for level, codes in enumerate(getattr(index, "codes", [])) if level != timed.index(True)]
    others = others if groups is None else [to_numpy(groups)]
    ranks, series = times.factorize(sort=True)[0], np.stack([np.zeros(len(times), int), *others])
    order = np.lexsort(series)
    order = order[ranks[order] >= 0]  # without the missing times
    falls = (np.diff(ranks[order]) < 0) & ~np.diff(series[:, order]).any(0)
    return int(order[1:][falls].min()) if falls.any() else None


class _Matcher:
    """It takes one argument after another, and learns the labels of each axis from the first that has them."""

    def __init__(self, known: Axes, keeps_x: bool = False, are_values: bool = False) -> None:
        self.known, self.keeps_x, self.are_values = known.by_role(), keeps_x, are_values
        self.axes = self.known | {"row": UNLABELLED}  # other rows may have another name
        self.indexes: dict[str, Any] = {}

    def found(self) -> Axes:
        return Axes.of_roles(self.axes | {"row": self.known["row"] if self.known["row"].dim else self.axes["row"]})

    def match(self, name: str, value: ArrayLike, roles: tuple[Role, ...]) -> ArrayLike:
        if holds_containers(value):
            return [self.match(f"{name}[{i}]", item, roles[1:]) for i, item in enumerate(value)]
        axes = axes_of(name, value)
        if axes is None or len(axes) != len(roles):
            return value
        if any(axis.dim is not None for axis in axes):
            order = self._order(name, axes, roles)
            value, axes = value.transpose(*(value.dims[i] for i in order)), tuple(axes[i] for i in order)
        for position, (role, (dim, labels)) in enumerate(zip(roles, axes, strict=True)):
            shared = isinstance(role, int) and value.shape[position] == 1
            dim = self._dim(name, role, None if shared else dim)
            if role == "row" and labels is not None:
                self.indexes[name], labels = labels, None
            labels, positions = self._labels(name, role, labels)
            self.axes[role] = Axis(dim, labels)
            if positions is not None:
                value = take(name, value, position, positions)
        return value

    def _order(self, name: str, axes: tuple[Axis, ...], roles: tuple[Role, ...]) -> list[int]:
        """A dimension whose name is known goes where that belongs, and the others fill the gaps."""
        role_of = {axis.dim: role for role, axis in (*self.known.items(), *self.axes.items()) if axis.dim is not None}
        placed = {role_of[axis.dim]: i for i, axis in enumerate(axes) if axis.dim in role_of}
        rest = (i for i in range(len(axes)) if i not in placed.values())
        if placed.keys() <= set(roles):
            order = [placed[role] if role in placed else next(rest) for role in roles]
            if not self._must_stay(name) or order[:-1] == sorted(order[:-1]):
                return order
        meant = ", ".join(
            f"{dim!r} as the {'batch' if isinstance(role, int) else noun_for(role)}" for dim, role in role_of.items()
        )
        raise ValueError(
            f"{name} has the dims {tuple(axis.dim for axis in axes)}, but the other data or the model has {meant}; "
            "transpose X to (batch dims, rows, features), and give each argument none or all of its batch dims"
        )

    def _dim(self, name: str, role: Role, dim: Any) -> Any:
        known = self.axes.get(role, UNLABELLED).dim
        if known is not None and dim is not None and dim != known and role not in ("feature", "target"):
            raise ValueError(
                f"{name} has the dim {dim!r} where the other data or the model has {known!r}; "
                f"if they are the same, match the dims with {name}.rename({{{dim!r}: {known!r}}})"
            )
        return dim if known is None else known

    def _labels(self, name: str, role: Role, present: Any) -> tuple[Any, list[int] | None]:
        was_fitted = isinstance(role, str) and self.known[role].labels is not None  # later frames may have more columns
        wanted, extras = self.axes.get(role, UNLABELLED).labels, self.are_values or was_fitted
        labels, positions = match_labels(name, role, present, wanted, extras, lenient=self.are_values)
        if positions is not None and isinstance(role, int) and self._must_stay(name):
            raise ValueError(
                f"the problems of {name} are in another order than the model's, and the results have no labels to "
                "tell which is which; align its coords with those of the fit, as with reindex_like"
            )
        return labels, positions

    def _must_stay(self, name: str) -> bool:
        return self.keeps_x and name.startswith("X")


def _check_rows(indexes: dict[str, Any], designs: int) -> None:
    """The problems in a list may each have an index of their own, unless an argument is shared among them."""
    places: dict[str, set[str]] = {}
    for name in indexes:
        argument, _, place = name.partition("[")
        places.setdefault(argument, set()).add(place)
    apart = all(each == other and len(each) <= designs for each in places.values() for other in places.values())
    firsts: dict[str, str] = {}
    for name, index in indexes.items():
        first = firsts.setdefault(name.partition("[")[2] if apart else "", name)
        if not same_labels(index, indexes[first]):
            raise ValueError(
                f"the row index of {name} differs from that of {first}; align them, as with {name}.loc[{first}.index] "
                f"or xarray.align, or pass {name}.to_numpy() to pair rows by position"
            )
