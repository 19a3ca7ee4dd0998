"""What the dtypes of a frame's columns say, and its one float64 array does not."""

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from ..problem import Integers
from . import tables
from .tables import ArrayLike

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
    found = _columns(name, value)
    if not found or len(found) != data.shape[-1] * data.shape[:-2].numel():
        return None, None
    by_place = [found[j :: data.shape[-1]] for j in range(data.shape[-1])]
    single = tuple(any(c.dtype.is_float() and c.dtype != nw.Float64 for c in same) for same in by_place)
    whole = tuple(all(c.dtype in (nw.Int64, nw.UInt64) for c in same) for same in by_place)
    integers = None
    if any(whole) and (data[..., list(whole)].abs() >= FAR).any():
        parts = torch.zeros_like(data, memory_format=torch.contiguous_format)
        for place, column in enumerate(found):
            problem, j = divmod(place, data.shape[-1])
            if whole[j]:
                values = torch.from_numpy(np.array(column.fill_null(0).to_numpy()))
                parts.view(-1, *data.shape[-2:])[problem, :, j] = remainders(values)
        integers = Integers(whole, parts)
    return single if any(single) else None, integers


def _columns(name: str, value: ArrayLike) -> "list[nw.Series] | None":
    """Those of a frame or a column, or of all in nested lists. None if there is anything else, or nothing to learn."""
    if isinstance(value, list | tuple):
        if not value or not tables.holds_containers(value):
            return None
        each = [_all_columns(name, item) for item in _leaves(value)]
        return [column for some in each for column in some] if all(each) else None
    return None if tables.has_numpy_dtype(value) else _all_columns(name, value)


def _all_columns(name: str, value: ArrayLike) -> "list[nw.Series]":
    table = tables.as_table(name, value)
    return (
        [] if table is None else [table] if isinstance(table, nw.Series) else list(map(table.get_column, table.columns))
    )


def _leaves(value: ArrayLike) -> list[ArrayLike]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]
