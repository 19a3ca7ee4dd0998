"""The labels along the axes of some data, such as its columns' names, as a model or a stream remembers them."""

import datetime
import importlib.util
import numbers
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Names: TypeAlias = tuple[Hashable, ...]
# What an axis is for: "row", "feature", "target", or for a batch dimension its position from the end, -1, -2, ...
Role: TypeAlias = str | int
# The name and the dtype of each level of a pandas index.
Levels: TypeAlias = list[tuple[Hashable, str]]


class Axis(NamedTuple):
    dim: Hashable = None  # its name in xarray
    labels: Any = None  # a pandas Index, an array or a tuple

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and self.dim == other.dim and same_labels(self.labels, other.labels)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.dim)


UNLABELLED = Axis()


class Axes(NamedTuple):
    """It can be compared and hashed, as a pytree's context must. The features' and targets' labels are tuples."""

    batch: tuple[Axis, ...] = ()  # the last of the batch dimensions
    row: Axis = UNLABELLED
    feature: Axis = UNLABELLED
    target: Axis = UNLABELLED

    def by_role(self) -> dict[Role, Axis]:
        batch = zip(batch_roles(len(self.batch)), self.batch, strict=True)
        return dict([*batch, ("row", self.row), ("feature", self.feature), ("target", self.target)])

    @staticmethod
    def of_roles(axes: dict[Role, Axis]) -> "Axes":
        depth = max((-role for role, axis in axes.items() if isinstance(role, int) and axis != UNLABELLED), default=0)
        batch = tuple(axes.get(role, UNLABELLED) for role in batch_roles(depth))
        row, feature, target = (axes.get(role, UNLABELLED) for role in Axes._fields[1:])
        return Axes(batch, row, _with_tuple(feature), _with_tuple(target))

    def indexed(self, index: tuple[Any, ...], dims: int) -> "Axes":
        """After an index with one ellipsis into `dims` batch dimensions. Only integers and slices keep labels."""
        if not self.batch:
            return self
        if not all(item is ... or isinstance(item, slice | numbers.Integral) for item in index):
            return self._replace(batch=())
        at = index.index(...)
        items = *index[:at], *[slice(None)] * (dims + 1 - len(index)), *index[at + 1 :]
        pairs = zip(self.batch[::-1], items[::-1], strict=False)
        kept = [Axis(dim, _sliced(labels, item)) for (dim, labels), item in pairs if isinstance(item, slice)]
        return Axes.of_roles(self._replace(batch=tuple(kept[::-1])).by_role())

    def to_state(self) -> dict[str, Any]:
        """The entries of a saved state. But for the features' names, `torch.load` reads them whatever they were."""
        axes = self._replace(feature=Axis(self.feature.dim)).by_role()
        plain = {role: (_key(dim), None if labels is None else keys(labels)) for role, (dim, labels) in axes.items()}
        levels = {role: found for role in axes if (found := _levels_of(axes[role].labels, plain[role][1]))}
        return {"feature_names": self.feature.labels, "axes": plain, "index_levels": levels}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Axes":
        """Format 1 has only the features' names, and format 2 no levels. Without pandas the labels stay plain."""
        found = {role: Axis(*axis) for role, axis in state.get("axes", {}).items()}
        for role, levels in state.get("index_levels", {}).items():
            if importlib.util.find_spec("pandas"):
                found[role] = Axis(found[role].dim, _to_index(found[role].labels, levels))
        axes = Axes.of_roles(found)
        return axes._replace(feature=Axis(axes.feature.dim, state["feature_names"]))


NO_AXES = Axes()


def batch_roles(dims: int) -> tuple[Role, ...]:
    return tuple(range(-dims, 0))


def noun_for(role: Role) -> str:
    return {"row": "rows", "feature": "columns", "target": "targets"}.get(str(role), "labels or coords")


def same_labels(first: Any, second: Any) -> bool:
    if first is second or first is None or second is None:
        return first is second
    if hasattr(first, "equals") and hasattr(second, "equals"):
        return bool(first.equals(second))
    return len(first) == len(second) and keys(first) == keys(second)


def match_labels(
    name: str, role: Role, present: Any, wanted: Any, extras: bool = False, lenient: bool = False
) -> tuple[Any, list[int] | None]:
    """The labels known from now on, and where each is among those `present` in an argument: None if all are in place.

    With `extras` the argument may have more labels. Targets, and with `lenient` problems, may have placeholders.
    """
    if present is None or wanted is None or same_labels(present, wanted) or keys(present) == keys(wanted):
        return present if wanted is None else wanted, None
    have, want, what = keys(present), keys(wanted), noun_for(role)
    if role == "target" and are_placeholders(want, have):
        return present, None
    if role != "feature" and (lenient or role == "target") and are_placeholders(have, want):
        return wanted, None
    counts, needed = Counter(have), set(want)
    if missing := [key for key in want if key not in counts]:
        raise ValueError(
            f"{name} lacks the {what} {_listed(missing)}, and has {_listed(have)}; add or rename them, "
            "or pass a plain array to go by position"
        )
    if len(needed) < len(want) or any(counts[key] > 1 for key in want):
        raise ValueError(f"the {what} repeat a label, so those of {name} cannot be matched; rename them")
    if not extras and len(have) > len(want):
        surplus = [key for key in have if key not in needed]
        raise ValueError(f"only {name} has the {what} {_listed(surplus)}; drop them, or add them to the other data")
    place = {key: position for position, key in enumerate(have)}
    return wanted, [place[key] for key in want]


def are_placeholders(labels: Names, others: Names = ()) -> bool:
    """Whether they are the 0, 1, 2, ... that pandas gives to data without labels, and none is among the `others`."""
    return labels == tuple(range(len(labels))) and set(labels).isdisjoint(others)


def keys(labels: Any) -> Names:
    """Labels as plain Python values, which are equal whichever library held them."""
    if getattr(labels, "tz", None):
        labels = labels.tz_convert(None)
    kind = labels.dtype.kind if isinstance(getattr(labels, "dtype", None), np.dtype) else "O"
    if kind == "M":
        return tuple(np.datetime_as_string(np.asarray(labels), "auto").tolist())
    if kind == "V":  # several keys
        return tuple(zip(*(keys(labels[name]) for name in labels.dtype.names), strict=True))
    return tuple(labels.tolist() if kind in "biuU" else map(_key, labels))


def _key(label: Any) -> Hashable:
    if isinstance(label, tuple):
        return tuple(map(_key, label))
    if hasattr(label, "to_datetime64"):  # pandas' Timestamp, which becomes UTC
        label = label.to_datetime64()
    elif isinstance(label, datetime.datetime) and label.tzinfo:
        label = label.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(label, datetime.date | np.datetime64):
        return str(np.datetime_as_string(np.datetime64(label), "auto"))
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return str(np.timedelta64(label, "ns"))
    label = label.item() if isinstance(label, np.generic) else label
    return label if label is None or (type(label) in (str, int, float, bool) and label == label) else str(label)


def _levels_of(labels: Any, plain: Any) -> Levels | None:
    """For a pandas index that `_to_index` can make again from its `plain` keys, which one of intervals is not."""
    if hasattr(labels, "nlevels"):
        levels = [(_key(level.name), str(level.dtype)) for level in getattr(labels, "levels", [labels])]
        with suppress(TypeError, ValueError):
            return levels if _to_index(plain, levels).equals(labels) else None
    return None


def _to_index(plain: Any, levels: Levels) -> Any:
    import pandas

    indexes = []
    for column, (name, dtype) in zip(zip(*plain, strict=True) if levels[1:] else [plain], levels, strict=True):
        is_date, has_zone = dtype.startswith("datetime64"), "," in dtype
        values = pandas.to_datetime(list(column), format="ISO8601", utc=has_zone) if is_date else list(column)
        indexes.append(pandas.Index(values, name=name, tupleize_cols=False).astype(dtype))
    return pandas.MultiIndex.from_arrays(indexes) if levels[1:] else indexes[0]


def _with_tuple(axis: Axis) -> Axis:
    return Axis(axis.dim, tuple(axis.labels.tolist())) if hasattr(axis.labels, "tolist") else axis


def _sliced(labels: Any, part: slice) -> Any:
    return None if labels is None else labels[part]


def _listed(labels: Any) -> str:
    """At most ten of them."""
    return f"{list(labels[:10])}"[:-1] + (", ...]" if len(labels) > 10 else "]")
