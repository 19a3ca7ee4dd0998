"""Arrays as users hold them become tensors, without a copy wherever a tensor can view them."""

import datetime
import math
import sys
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from ..runtime.devices import CPU
from ..runtime.transforms import in_memory, is_traced
from . import tables
from .tables import ArrayLike as ArrayLike

HALF_OR_SINGLE = frozenset({torch.float16, torch.bfloat16, torch.float32})
_SIGNED = {torch.int8, torch.int16, torch.int32, torch.int64}
_UNSIGNED = {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_READABLE = HALF_OR_SINGLE | {torch.float64} | _SIGNED | _UNSIGNED

_FOR_COMPLEX = "torchlinreg.linalg.lstsq solves complex least squares, for tensors"
# NumPy's dtype.kind -> what such data is called, and the cure.
_REFUSED = {
    "c": ("complex", _FOR_COMPLEX),
    "M": ("dates", "subtract a start date and divide by a unit of time"),
    "m": ("time spans", "divide by a unit of time"),
    "V": ("a structured array", "use numpy.lib.recfunctions.structured_to_unstructured"),
    **dict.fromkeys("SUT", ("text", tables.ENCODE)),
}


def to_tensor(name: str, value: ArrayLike, device: torch.device | None = None) -> Tensor:
    """`value` as a real, dense tensor. Anything but a tensor is put on `device`."""
    if not isinstance(value, Tensor):
        plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
        tensor = _from_numpy(value if plain else _to_numpy(name, value))
        return tensor if device is None or device == CPU else tensor.to(device)
    if value.layout is not torch.strided:
        raise TypeError(f"{name} is sparse ({value.layout}); pass {name}.to_dense()")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; pad it, and mask the padding with weights")
    if (
        type(value) is not Tensor
        and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not is_traced()
    ):
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose numbers are not in plain memory; pass a plain tensor, "
            "with any mask as weights. A FakeTensor serves only while tracing, inside its mode"
        )
    if value.dtype not in _READABLE:
        cure = _FOR_COMPLEX if value.is_complex() else f"pass {name}.float()"
        raise TypeError(f"{name} has dtype {value.dtype}, which cannot be fitted; {cure}")
    return in_memory(value)


def _to_numpy(name: str, value: ArrayLike) -> np.ndarray:
    if (block := tables.numpy_block(value)) is not None:
        return block
    if (table := tables.as_table(name, value)) is not None:
        return _from_table(name, table)
    if tables.holds_containers(value):
        value = [_to_numpy(f"{name}[{i}]", item) for i, item in enumerate(value)]
    if hasattr(value, "tocsr"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{name} cannot be read as one array ({error}); join tensors with torch.stack, "
            "and pad problems of different lengths and mask the padding with weights"
        ) from error
    _check_kind(name, array.dtype.kind)
    array = _from_objects(name, array) if array.dtype.kind == "O" else array
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(value.mask, np.nan, array)
    return array


def _check_kind(name: str, kind: str) -> None:
    if kind in _REFUSED:
        what, cure = _REFUSED[kind]
        raise TypeError(f"{name} is {what}, not real numbers; {cure}")


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Python objects as float64. None and pd.NA are NaN; text is refused, even "1.5"."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)

    def number(item: Any) -> float:
        if array.ndim and (item is None or item is missing):
            return np.nan
        _check_kind(name, "M" if isinstance(item, datetime.date) else np.asarray(item).dtype.kind)
        if not hasattr(item, "__float__") or np.ndim(item):
            raise TypeError(f"{name} holds a {type(item).__name__}; pass real numbers")
        return float(item)

    return np.fromiter(map(number, array.flat), np.float64, array.size).reshape(array.shape)


def _from_table(name: str, table: tables.Table) -> np.ndarray:
    if isinstance(table, nw.Series):
        return _to_numpy(name, tables.column_values(name, table))
    if (array := tables.numbers_at_once(table)) is not None:
        return array
    columns = [_from_table(f"column {key!r} of {name}", table.get_column(key)) for key in table.columns]
    if nested := [key for key, column in zip(table.columns, columns, strict=True) if column.ndim > 1]:
        raise TypeError(f"column {nested[0]!r} of {name} holds arrays; pass that column alone, or split it up")
    return np.stack(columns).T


def _from_numpy(array: np.ndarray) -> Tensor:
    item, strides = array.itemsize, array.strides
    if item > 8 or not array.dtype.isnative or (strides and (min(strides) < 0 or math.gcd(*strides) % item)):
        array = array.astype(array.dtype.newbyteorder("=") if item <= 8 else np.float64, order="C")
    # from_numpy is the quicker, but warns about read-only arrays.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
