"""Labels as users hold them become sorted distinct values and a number for each row."""

import datetime
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from ..runtime.transforms import in_memory, to_numpy
from . import tables
from .axes import keys
from .containers import ArrayLike, to_tensor

# Integers are counted instead of sorted if they span at most this many values for each row.
MAX_SPAN_PER_ROW = 4
# A model may keep a table of this many entries (1 MB) to look its labels up, however few they are.
MAX_FREE_SPAN = 2**17
# float64 tells apart the integers up to this size.
MAX_EXACT = 2**53
_INTEGERS = nw.Int8, nw.Int16, nw.Int32, nw.Int64, nw.UInt8, nw.UInt16, nw.UInt32
Picked = TypeVar("Picked")


class Encoded(NamedTuple):
    labels: np.ndarray  # (G,), sorted
    codes: Tensor  # int64: each row's position in `labels`


def encode(name: str, value: ArrayLike, rows: int, device: torch.device) -> Encoded:
    """One label for each row: integers, strings, dates or categories. Ordered categories keep their order.

    A frame of several key columns gives a structured array of labels, with a field for each column.
    """
    if isinstance(table := tables.as_table(name, value), nw.DataFrame) and table.columns:
        return _encode_keys(name, table, rows, device)
    if isinstance(value, str):
        raise TypeError(f"{name} is the name {value!r}; pass the column itself, as in frame[{value!r}]")
    if isinstance(value, list) and value and isinstance(tables.as_table(name, value[0]), nw.Series):
        raise TypeError(f"{name} is a list of columns; pass several keys as one frame, as in frame[['a', 'b']]")
    labels, codes = _encode(name, value, device)
    if codes.shape != (rows,):
        raise ValueError(
            f"{name} has shape {tuple(codes.shape)}, but X has {rows} rows; pass one label for each row, as ({rows},)"
        )
    may_lack = codes.is_cpu and (not isinstance(value, Tensor) or value.is_floating_point())  # integers never do
    if may_lack and rows and codes.min() < 0:
        row = int(codes.argmin())
        raise ValueError(f"{name} has a missing label at row {row}; drop such rows, or give them a label")
    return Encoded(labels, codes.to(device))


def _encode_keys(name: str, frame: "nw.DataFrame[Any]", rows: int, device: torch.device) -> Encoded:
    first, *others = (encode(name, column.to_native(), rows, device) for column in frame.iter_columns())
    columns, codes = [first.labels], first.codes
    for labels, more in others:
        count = max(len(labels), 1)
        pairs, codes = _encode_integers(codes * count + more)
        columns = [*(column[pairs // count] for column in columns), labels[pairs % count]]
    return Encoded(_as_records(dict(zip(frame.columns, columns, strict=True))), codes) if others else first


def _as_records(columns: dict[Any, np.ndarray]) -> np.ndarray:
    fields = {
        str(key): column.astype(object) if column.dtype.kind == "T" else column for key, column in columns.items()
    }
    return np.rec.fromarrays(list(fields.values()), [(key, c.dtype) for key, c in fields.items()]).view(np.ndarray)


def encode_all(name: str, value: ArrayLike, device: torch.device) -> Encoded:
    """`encode` for labels of any shape. A missing one has the code -1."""
    labels, codes = _encode(name, value, device)
    return Encoded(labels, codes.to(device))


def _encode(name: str, value: ArrayLike, device: torch.device) -> Encoded:
    """Plain integers are encoded on the `device`, and all else on the host."""
    table = tables.as_table(name, value)
    if isinstance(table, nw.Series) and (categories := tables.categories_of(table)):
        return _encode_categories(name, categories)
    if (integers := as_integers(value)) is None:
        array = _to_array(name, value)
        integers = as_integers(array)
    if integers is not None:
        labels, codes = _encode_integers(integers.flatten().to(device))
        return Encoded(labels, codes.view(integers.shape))
    return _encode_array(name, array)


def as_integers(value: ArrayLike) -> Tensor | None:
    """Labels that plainly are integers, as contiguous int64."""
    if not isinstance(value, Tensor):
        value = value if (block := tables.numpy_block(value)) is None else block
        column = tables.as_table("labels", value)
        if isinstance(column, nw.Series) and column.dtype in _INTEGERS and not column.null_count():
            value = column.to_numpy()
        if type(value) is not np.ndarray or value.dtype.kind not in "iu" or not np.can_cast(value.dtype, np.int64):
            return None
        return to_tensor("labels", value.astype(np.int64, order="C", copy=False))
    value = in_memory(value)
    if value.dtype is not torch.int64:
        if value.is_floating_point() or value.is_complex() or value.dtype in (torch.bool, torch.uint64):
            return None
        value = value.long()
    return value.contiguous()


def dense_table(known: np.ndarray) -> tuple[int, Tensor] | None:
    """For integers that lie close together: the lowest, and from there on each one's position in `known`, or -1."""
    if known.dtype != np.int64 or not len(known):
        return None
    lowest, highest = int(known.min()), int(known.max())
    if highest - lowest >= max(MAX_SPAN_PER_ROW * len(known), MAX_FREE_SPAN):
        return None
    table = np.full(highest - lowest + 1, -1, np.int64)
    table[known[::-1] - lowest] = np.arange(len(known))[::-1]  # of repeated labels, the first
    return lowest, torch.from_numpy(table)


def look_up(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The position in `known` of each label, or -1."""
    if not len(known):
        return np.full(len(wanted), -1)
    if known.dtype.names:
        return _look_up_keys(wanted, known)
    kinds = {wanted.dtype.kind, known.dtype.kind}
    try:
        if kinds == {"M", "O"}:
            wanted, known = wanted.astype("M8[us]"), known.astype("M8[us]")
        elif len(kinds) > 1 and kinds <= set("iuf"):
            wanted, known = wanted.astype(object), known.astype(object)  # NumPy would compare them in float64
        order = known.argsort(kind="stable")
        positions = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
        return np.where(known[positions] == wanted, positions, -1)
    except (TypeError, ValueError):  # labels of another kind, none of which is known
        return np.full(len(wanted), -1)


def _look_up_keys(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Named keys are matched by their names, and plain tuples by position."""
    names, given = known.dtype.names or (), wanted.dtype.names
    if given is None and all(isinstance(label, tuple) and len(label) == len(names) for label in wanted):
        columns = {name: _to_array(name, [label[i] for label in wanted]) for i, name in enumerate(names)}
    elif set(given or ()) == set(names):
        columns = {name: wanted[name] for name in names}
    else:
        found = f"the columns {list(given)}" if given else "one key"
        raise ValueError(f"groups has {found}, but the model has the keys {list(names)}; pass a frame of those")
    positions, own = np.zeros(len(wanted), np.int64), np.zeros(len(known), np.int64)
    for name in names:  # each label becomes the position of the first that agrees with it in the keys so far
        new = look_up(columns[name], known[name])
        pairs = own * len(known) + look_up(known[name], known[name])
        positions, own = look_up(np.where(new < 0, -1, positions * len(known) + new), pairs), look_up(pairs, pairs)
    return positions


def as_shown(labels: Any) -> Any:
    """Labels as users get them: several keys become tuples."""
    if not (names := getattr(getattr(labels, "dtype", None), "names", None)):
        return labels
    columns = (np.asarray(labels)[name].ravel() for name in names)
    tuples = zip(*(column if column.dtype.kind in "Mm" else column.tolist() for column in columns), strict=True)
    return np.fromiter(tuples, object, labels.size).reshape(labels.shape)[()]


class LabelTable:
    """Labels that can be hashed and compared as a whole, as a pytree's context must."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LabelTable) or self.values.dtype.names != other.values.dtype.names:
            return False
        return self is other or np.array_equal(self.values, other.values)

    def __hash__(self) -> int:
        return len(self.values)

    def position(self, label: Any) -> int:
        """That of one label. A date may be given as text."""
        names = self.values.dtype.names or ()
        if not names:
            position = look_up(_one_label(label, self.values), self.values)[0]
        elif isinstance(label, tuple) and len(label) == len(names):
            parts = {name: _one_label(key, self.values[name]) for name, key in zip(names, label, strict=True)}
            position = look_up(_as_records(parts), self.values)[0]
        else:
            raise KeyError(f"a label has the keys {list(names)}, but loc got {label!r}; pass one value for each")
        if position < 0:
            shown = np.array2string(as_shown(self.values[:5]), separator=", ")
            raise KeyError(f"no group has the label {label!r}; the labels start with {shown}")
        return int(position)

    def to_index(self) -> Any:
        """A pandas Index named "group", or for several keys a MultiIndex with their names."""
        import pandas

        if names := self.values.dtype.names:
            return pandas.MultiIndex.from_arrays([self.values[name] for name in names], names=names)
        return pandas.Index(self.values, name="group")

    def to_state(self) -> dict[str, Any]:
        """Plain Python values: `torch.load` refuses NumPy arrays."""
        if names := self.values.dtype.names:
            return {"keys": {name: LabelTable(self.values[name]).to_state() for name in names}}
        values = self.values.view(np.int64) if self.values.dtype.kind in "Mm" else self.values
        dtype = "O" if self.values.dtype.kind == "T" else self.values.dtype.str
        return {"dtype": dtype, "values": values.tolist()}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "LabelTable":
        if "keys" in state:
            return LabelTable(_as_records({name: LabelTable.from_state(s).values for name, s in state["keys"].items()}))
        return LabelTable(np.fromiter(state["values"], state["dtype"], len(state["values"])))


class Locator(Generic[Picked]):
    """What `loc` is: it passes the label in its brackets to a function."""

    def __init__(self, pick: Callable[[Any], Picked]) -> None:
        self._pick = pick

    def __getitem__(self, label: Any) -> Picked:
        return self._pick(label)

    __iter__ = None  # or Python would iterate with the labels 0, 1, 2, ...


def _one_label(label: Any, known: np.ndarray) -> np.ndarray:
    label = label.item() if isinstance(label, Tensor) else label
    if known.dtype.kind == "M" and isinstance(label, str | datetime.date):
        with suppress(ValueError):
            return np.array([np.datetime64(str(keys([label])[0]))])
    plain = isinstance(label, int | float | np.generic) and known.dtype.kind != "O"
    return np.array([label]) if plain else np.fromiter([label], object, 1)


def _to_array(name: str, value: ArrayLike) -> np.ndarray:
    """Where the container marks a label as missing, it is None."""
    if isinstance(value, Tensor):
        return to_numpy(in_memory(value.double() if value.is_floating_point() else value))
    if (table := tables.as_table(name, value)) is not None:
        if isinstance(table, nw.Series):
            return tables.label_values(table)
        return _to_array(name, list(table.iter_columns())).T
    if np.ma.is_masked(value):
        return np.where(value.mask, np.array(None), value.data.astype(object))
    if tables.holds_containers(value):
        parts = [_to_array(name, item) for item in value]
        alike = len({part.dtype.kind for part in parts}) == 1
        return np.array(parts) if alike else np.array([part.tolist() for part in parts], object)
    array = np.asarray(value)
    # NumPy turns every item of a list into text if one is text, NaN too, and may round large integers to floats.
    changed = array.dtype.kind == "U" or (array.dtype.kind == "f" and (np.abs(array) >= MAX_EXACT).any())
    return np.array(value, object) if changed and not hasattr(value, "dtype") else array


def _encode_array(name: str, array: np.ndarray) -> Encoded:
    flat = array.reshape(-1)
    if flat.dtype.kind in "OMmf" and (pandas := sys.modules.get("pandas")):  # it hashes, where NumPy sorts
        codes, labels = pandas.factorize(flat)
        labels, codes = _sorted(name, labels.astype(flat.dtype), codes)
    else:
        present = (flat == flat) & (np.not_equal(flat, np.array(None)) if flat.dtype.kind == "O" else True)
        codes = np.full(len(flat), -1)
        with _sorting(name):
            labels, codes[present] = np.unique(flat[present], return_inverse=True)
    return Encoded(labels, torch.from_numpy(codes).view(array.shape))


def _encode_integers(values: Tensor) -> Encoded:
    """It waits for a GPU twice, or three times if the integers lie far apart."""
    low, high = to_numpy(torch.stack(values.aminmax())).tolist() if values.shape[0] else (0, 0)
    if high - low >= MAX_SPAN_PER_ROW * values.shape[0]:
        labels, codes = values.unique(return_inverse=True)
        return Encoded(to_numpy(labels), codes)
    codes = values - low if low else values
    if values.is_cpu:  # torch's threads would all write to the same few cache lines
        seen = np.zeros(high - low + 1, bool)
        seen[to_numpy(codes)] = True
        present = torch.from_numpy(seen)
    else:
        present = torch.zeros(high - low + 1, dtype=torch.bool, device=values.device).index_fill(0, codes, True)
    labels = to_numpy(present).nonzero()[0]
    if len(labels) <= high - low:
        codes = present.cumsum(0).sub_(1).index_select(0, codes)
    return Encoded(labels + low, codes)


def _encode_categories(name: str, categories: tables.Categories) -> Encoded:
    used, ranks = _encode_integers(torch.from_numpy(categories.codes.astype(np.int64)))
    codes = to_numpy(ranks)
    if len(used) and used[0] < 0:
        used, codes = used[1:], codes - 1
    labels = categories.values[used]
    if not categories.ordered:
        labels, codes = _sorted(name, labels, codes)
    return Encoded(labels, torch.from_numpy(codes))


def _sorted(name: str, labels: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with _sorting(name):
        order = labels.argsort(kind="stable")
    return labels[order], np.append(order.argsort(), -1)[codes]


@contextmanager
def _sorting(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{name} holds labels that cannot be sorted ({error}); give them all one type") from error
