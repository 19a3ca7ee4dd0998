"""Arrays as users hold them become tensors, without a copy wherever a tensor can view them."""

import datetime
import math
import sys
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .devices import CPU
from .transforms import in_memory, is_traced

# A tensor, a NumPy array, a pandas object or nested lists.
ArrayLike: TypeAlias = Any
Names: TypeAlias = tuple[Hashable, ...]

HALF_OR_SINGLE = frozenset({torch.float16, torch.bfloat16, torch.float32})
_SIGNED = {torch.int8, torch.int16, torch.int32, torch.int64}
_UNSIGNED = {torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_READABLE = HALF_OR_SINGLE | {torch.float64} | _SIGNED | _UNSIGNED
_NEVER_PANDAS = {Tensor, np.ndarray, type(None)}

_ENCODE = "encode it as numbers first, for example with pandas.get_dummies"
_SPLIT = "fit the real and imaginary parts as separate columns"
# NumPy's dtype.kind -> what such data is called, and the cure.
_REFUSED = {
    "c": ("complex", _SPLIT),
    "M": ("dates", "subtract a start date and divide by a unit of time"),
    "m": ("time spans", "divide by a unit of time"),
    "V": ("a structured array", "use numpy.lib.recfunctions.structured_to_unstructured"),
    **dict.fromkeys("SUT", ("text", _ENCODE)),
}


def to_tensor(name: str, value: ArrayLike, device: torch.device | None = None) -> Tensor:
    """`value` as a real, dense tensor. Anything but a tensor is put on `device`."""
    if not isinstance(value, Tensor):
        plain = type(value) is np.ndarray and _is_plain(value.dtype)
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
        cure = _SPLIT if value.is_complex() else f"pass {name}.float()"
        raise TypeError(f"{name} has dtype {value.dtype}, which cannot be fitted; {cure}")
    return in_memory(value)


def is_pandas(value: object, *kinds: str) -> bool:
    """Whether `value` is one of these pandas classes. It never imports pandas."""
    if type(value) in _NEVER_PANDAS or (pandas := sys.modules.get("pandas")) is None:
        return False
    return isinstance(value, tuple([getattr(pandas, kind) for kind in kinds]))


def column_names(X: ArrayLike) -> Names | None:
    return tuple(X.columns.tolist()) if is_pandas(X, "DataFrame") else None


def pick_columns(X: ArrayLike, names: Names | None) -> ArrayLike:
    """The columns of a DataFrame that a model was fitted on, in the model's order."""
    present = column_names(X)
    if names is None or present is None or present == names:
        return X
    if missing := [name for name in names if name not in X.columns]:
        raise ValueError(f"X lacks the columns {missing} that the model was fitted on; add them")
    picked = X[list(names)]
    if picked.shape[1] != len(names):
        raise ValueError("X repeats a column name, so its columns cannot be matched; rename them")
    return picked


def check_row_indexes(**arguments: ArrayLike) -> None:
    """Refuse pandas arguments whose rows are labelled differently."""
    labelled = [(k, v.index) for k, v in arguments.items() if is_pandas(v, "DataFrame", "Series")]
    for name, index in labelled[1:]:
        first, wanted = labelled[0]
        if not index.equals(wanted):
            raise ValueError(
                f"the row index of {name} differs from that of {first}; align them with "
                f"{name}.loc[{first}.index], or pass {name}.to_numpy() to pair rows by position"
            )


def _to_numpy(name: str, value: ArrayLike) -> np.ndarray:
    if is_pandas(value, "DataFrame", "Series", "Index", "Categorical"):
        return _from_pandas(name, value)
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


def _from_pandas(name: str, value: Any) -> np.ndarray:
    if value.ndim == 1:
        if _is_plain(value.dtype):
            return value.to_numpy()
        return _from_column(name, sys.modules["pandas"].Series(value, copy=False))
    dtypes = set(value.dtypes.tolist())
    if all(map(_is_plain, dtypes)):
        return value.to_numpy(np.result_type(*dtypes or [np.float64]))
    columns = [_from_column(f"column {key!r} of {name}", column) for key, column in value.items()]
    return np.stack(columns).T


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_column(name: str, column: Any) -> np.ndarray:
    dtype = column.dtype
    if is_pandas(dtype, "CategoricalDtype"):
        raise TypeError(f"{name} is categorical, not real numbers; {_ENCODE}")
    _check_kind(name, dtype.kind)
    if dtype.kind == "O":
        return _from_objects(name, column.to_numpy(object))
    if not column.hasnans:
        return column.to_numpy()
    single = getattr(dtype, "numpy_dtype", dtype) in (np.float16, np.float32)
    return column.to_numpy(np.float32 if single else np.float64, na_value=np.nan)


def _from_numpy(array: np.ndarray) -> Tensor:
    item, strides = array.itemsize, array.strides
    if item > 8 or not array.dtype.isnative or (strides and (min(strides) < 0 or math.gcd(*strides) % item)):
        array = array.astype(array.dtype.newbyteorder("=") if item <= 8 else np.float64, order="C")
    # from_numpy is the quicker, but warns about read-only arrays.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
