"""What the dtypes of a frame's columns say, and its one float64 array does not."""

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from ..problem import Integers
from . import tables
from .tables import ArrayLike, Table

# Integers from this size on are measured from an origin. Smaller ones lose nothing to float64 or to the rank rule.
FAR = 2**32
# The low bits, without which any 64-bit integer is a float64.
LOW_BITS = 2**11 - 1


def remainders(integers: Tensor) -> Tensor:
    """int64 or uint64 numbers less their nearest float64."""
    bits = integers.to(torch.int64)
    low = bits & LOW_BITS
    high = (bits - low).double()
    if not integers.dtype.is_signed:
        high = high.where(bits >= 0, high + 2.0**64)
    return (high - integers.double()).add_(low)


def describe(name: str, value: ArrayLike, data: Tensor) -> tuple[tuple[bool, ...] | None, Integers | None]:
    """Which columns have single precision, if only some do, and the large integers. `data` was made of `value`."""
    if data.dtype is not torch.float64 or not data.numel() or tables.is_plain(value):
        return None, None
    found = _tables(name, value)
    dtypes = [dtype for t in found for dtype in ([t.dtype] if isinstance(t, nw.Series) else t.schema.dtypes())]
    if len(dtypes) != data.shape[-1] * data.shape[:-2].numel() or set(map(type, dtypes)) == {nw.Float64}:
        return None, None
    by_place = [dtypes[j :: data.shape[-1]] for j in range(data.shape[-1])]
    single = tuple(any(dtype.is_float() and dtype != nw.Float64 for dtype in same) for same in by_place)
    whole = tuple(all(dtype in (nw.Int64, nw.UInt64) for dtype in same) for same in by_place)
    integers = None
    if any(whole) and (data[..., list(whole)].abs() >= FAR).any():
        parts = torch.zeros_like(data, memory_format=torch.contiguous_format)
        columns = (column for t in found for column in ([t] if isinstance(t, nw.Series) else t.iter_columns()))
        for place, column in enumerate(columns):
            problem, j = divmod(place, data.shape[-1])
            if whole[j]:
                values = torch.from_numpy(np.array(column.fill_null(0).to_numpy()))
                parts.view(-1, *data.shape[-2:])[problem, :, j] = remainders(values)
        integers = Integers(whole, parts)
    return single if any(single) else None, integers


def _tables(name: str, value: ArrayLike) -> "list[Table]":
    """A frame or a column, or all in nested lists. It is empty if there is anything else, or nothing to learn."""
    if not isinstance(value, list | tuple):
        items = [] if tables.has_numpy_dtype(value) else [value]
    else:
        items = _leaves(value) if value and tables.holds_containers(value) else []
    found = [table for item in items if (table := tables.as_table(name, item)) is not None]
    return found if len(found) == len(items) else []


def _leaves(value: ArrayLike) -> list[ArrayLike]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]
