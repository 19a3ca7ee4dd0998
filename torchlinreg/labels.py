"""Labels as users hold them become sorted distinct values and a number for each row."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .inputs import ArrayLike, is_pandas, to_tensor
from .transforms import in_memory, to_numpy

# Integers are counted instead of sorted if they span at most this many values for each row.
MAX_SPAN_PER_ROW = 4
# A model may keep a table of this many entries (1 MB) to look its labels up, however few they are.
MAX_FREE_SPAN = 2**17


class Encoded(NamedTuple):
    labels: np.ndarray  # (G,), sorted
    codes: Tensor  # (N,), int64: each row's position in `labels`


def encode(name: str, value: ArrayLike, rows: int, device: torch.device) -> Encoded:
    """Integers, strings, dates or categories. Ordered categories keep their order."""
    if (integers := as_integers(value)) is not None:
        _check_shape(name, tuple(integers.shape), rows)
        return _encode_integers(integers.to(device))
    if is_pandas(value, "Series", "Index", "Categorical") and not isinstance(value.dtype, np.dtype):
        # Categories, and pandas' own types of text, zoned times and nullable numbers.
        return _encode_categories(name, sys.modules["pandas"].Categorical(value), rows, device)
    array = _to_array(value)
    _check_shape(name, array.shape, rows)
    if np.ma.is_masked(value):
        _check_present(name, value.mask)
    if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64):
        return _encode_integers(torch.from_numpy(np.require(array, np.int64, ["C", "W"])).to(device))
    try:
        if array.dtype.kind in "OMmf" and (pandas := sys.modules.get("pandas")):  # it hashes, where NumPy sorts
            codes, labels = pandas.factorize(array)
            _check_present(name, codes < 0)
            return _sorted(labels.astype(array.dtype), codes, device)
        missing = array != array
        _check_present(name, missing | np.equal(array, np.array(None)) if array.dtype.kind == "O" else missing)
        labels, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"{name} holds labels that cannot be sorted ({error}); give them all one type") from error
    return Encoded(labels, torch.from_numpy(codes).to(device))


def as_integers(value: ArrayLike) -> Tensor | None:
    """Labels that plainly are integers, as contiguous int64."""
    if not isinstance(value, Tensor):
        array = value.to_numpy() if is_pandas(value, "Series", "Index") and isinstance(value.dtype, np.dtype) else value
        if type(array) is not np.ndarray or array.dtype.kind not in "iu" or not np.can_cast(array.dtype, np.int64):
            return None
        return to_tensor("labels", array.astype(np.int64, order="C", copy=False))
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
    try:
        if "M" in (wanted.dtype.kind, known.dtype.kind) and "O" in (wanted.dtype.kind, known.dtype.kind):
            wanted, known = wanted.astype("M8[us]"), known.astype("M8[us]")
        order = known.argsort(kind="stable")
        positions = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
        return np.where(known[positions] == wanted, positions, -1)
    except (TypeError, ValueError):  # labels of another kind, none of which is known
        return np.full(len(wanted), -1)


class LabelTable:
    """Labels that can be hashed and compared as a whole, as a pytree's context must."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, LabelTable) and np.array_equal(self.values, other.values))

    def __hash__(self) -> int:
        return len(self.values)

    def to_state(self) -> dict[str, Any]:
        """Plain Python values: `torch.load` refuses NumPy arrays."""
        values = self.values.view(np.int64) if self.values.dtype.kind in "Mm" else self.values
        dtype = "O" if self.values.dtype.kind == "T" else self.values.dtype.str
        return {"dtype": dtype, "values": values.tolist()}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "LabelTable":
        return LabelTable(np.fromiter(state["values"], state["dtype"], len(state["values"])))


def _to_array(value: ArrayLike) -> np.ndarray:
    if isinstance(value, Tensor):
        return to_numpy(in_memory(value.double() if value.is_floating_point() else value))
    array = np.asarray(value)
    # NumPy turns every item of a list into text if one is text, NaN too.
    return np.array(value, object) if array.dtype.kind == "U" and not hasattr(value, "dtype") else array


def _encode_integers(values: Tensor) -> Encoded:
    low, high = map(int, values.aminmax()) if values.shape[0] else (0, 0)
    if high - low >= MAX_SPAN_PER_ROW * values.shape[0]:
        labels, codes = values.unique(return_inverse=True)
        return Encoded(to_numpy(labels), codes)
    codes = values - low if low else values
    present = codes.bincount(minlength=high - low + 1)
    labels = to_numpy(present).nonzero()[0]
    if len(labels) <= high - low:
        codes = (present.clamp_(max=1).cumsum_(0) - 1).index_select(0, codes)
    return Encoded(labels + low, codes)


def _encode_categories(name: str, column: Any, rows: int, device: torch.device) -> Encoded:
    _check_shape(name, column.shape, rows)
    _check_present(name, column.codes < 0)
    used, codes = _encode_integers(torch.from_numpy(column.codes.astype(np.int64)))
    labels = column.categories[used].to_numpy()
    return Encoded(labels, codes.to(device)) if column.ordered else _sorted(labels, to_numpy(codes), device)


def _sorted(labels: np.ndarray, codes: np.ndarray, device: torch.device) -> Encoded:
    order = labels.argsort(kind="stable")
    return Encoded(labels[order], torch.from_numpy(order.argsort()[codes]).to(device))


def _check_shape(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape != (rows,):
        raise ValueError(f"{name} has shape {shape}, but X has {rows} rows; pass one label for each row, as ({rows},)")


def _check_present(name: str, missing: np.ndarray) -> None:
    if missing.any():
        raise ValueError(f"{name} has a missing label at row {missing.argmax()}; drop such rows, or give them a label")
