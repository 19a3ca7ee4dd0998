"""Read the data frames and columns of pandas, polars and Arrow, through narwhals, and the labels of those and xarray.

None of these libraries is imported here: whoever holds one of their objects has done that.
"""

import re
import sys
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from .axes import UNLABELLED, Axis

# A tensor, a NumPy array, a frame or a column, an xarray DataArray, or nested lists of those.
ArrayLike: TypeAlias = Any
Table: TypeAlias = "nw.DataFrame[Any] | nw.Series[Any]"

_PLAIN = frozenset({Tensor, np.ndarray, type(None), float, int, bool, str})
ENCODE = "encode it as numbers first, for example with pandas.get_dummies"


class Categories(NamedTuple):
    values: np.ndarray  # the distinct labels, some of which may not occur
    codes: np.ndarray  # (N,): each row's position in `values`, or -1 where it has no label
    ordered: bool


def is_plain(value: object) -> bool:
    """Whether it surely has neither labels nor a mask."""
    # Dynamo shows a NumPy number as an array, but only to `is`.
    return type(value) is np.ndarray or type(value) in _PLAIN or isinstance(value, Tensor | np.generic)


def is_pandas(value: object, *kinds: str) -> bool:
    """Whether `value` is one of these pandas classes."""
    return _is_instance(value, "pandas", *kinds)


def as_table(name: str, value: Any) -> "Table | None":
    """`value` as a frame or a column, if it is one."""
    if is_plain(value) or isinstance(value, list | tuple):
        return None
    if is_pandas(value, "Index", "api.extensions.ExtensionArray"):
        value = sys.modules["pandas"].Series(value.to_flat_index() if is_pandas(value, "Index") else value, copy=False)
    elif is_pandas(value, "DataFrame") and not value.columns.is_unique:  # narwhals needs a name for each column
        value = value.set_axis(range(value.shape[1]), axis=1)
    elif _is_instance(value, "pyarrow", "Array"):
        value = sys.modules["pyarrow"].chunked_array([value])
    elif _is_instance(value, "pyarrow", "RecordBatch"):
        value = sys.modules["pyarrow"].table(value)
    table = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; pass {name}.collect()")
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def holds_containers(value: Any) -> bool:
    """Whether `value` is a list, or a list of lists, with items whose labels or masks NumPy would drop."""
    if not isinstance(value, list | tuple):
        return False
    kinds = {kind for kind in set(map(type, value)) - _PLAIN if hasattr(kind, "__len__")}
    if not kinds or any(not issubclass(kind, list | tuple | str | bytes) for kind in kinds):
        return bool(kinds)
    return holds_containers(list(chain.from_iterable(item for item in value if isinstance(item, list | tuple))))


def shape_of(value: Any) -> tuple[int, ...]:
    """Of a list, going by its first item."""
    if isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0])) if value else (0,)
    shape = tuple(value.shape if hasattr(value, "shape") else [len(value)] if hasattr(value, "__len__") else ())
    is_polars = _is_instance(value, "polars", "Series")  # whose entries may be arrays
    return shape + getattr(value.dtype, "shape", ()) if is_polars else shape


def axes_of(name: str, value: Any) -> tuple[Axis, ...] | None:
    """The labels along each axis, or None for a container that has none. A lone column's name is no label."""
    if is_pandas(value, "DataFrame", "Series"):
        return tuple(Axis(None, labels) for labels in value.axes)
    if _is_instance(value, "xarray", "DataArray", "Variable"):
        indexes = getattr(value, "indexes", {})
        # xarray calls the dimensions that were given no name dim_0, dim_1 and so on.
        return tuple(Axis(None if re.fullmatch(r"dim_\d+", str(dim)) else dim, indexes.get(dim)) for dim in value.dims)
    table = as_table(name, value)
    return (UNLABELLED, Axis(None, tuple(table.columns))) if isinstance(table, nw.DataFrame) else None


def take(name: str, value: Any, axis: int, positions: list[int]) -> Any:
    """Some entries along an axis that has labels."""
    if is_pandas(value, "DataFrame", "Series"):
        return value.take(positions, axis=axis)
    table = as_table(name, value)
    return table[:, positions].to_native() if isinstance(table, nw.DataFrame) else value[{value.dims[axis]: positions}]


def numpy_block(value: Any) -> np.ndarray | None:
    """The array of a pandas object of one real NumPy dtype. narwhals takes ten times as long as a small fit for it."""
    return value.to_numpy() if has_numpy_dtype(value) else None


def has_numpy_dtype(value: Any) -> bool:
    if not is_pandas(value, "DataFrame", "Series"):
        return False
    dtypes = {value.dtype} if value.ndim == 1 else set(value.dtypes.tolist())
    return len(dtypes) == 1 and all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def numbers_at_once(frame: "nw.DataFrame[Any]") -> np.ndarray | None:
    """The array of a frame with one plain dtype: a view, if its library holds it in one block."""
    dtypes = set(frame.schema.values())
    if not dtypes:
        return np.empty(frame.shape)
    if len(dtypes) > 1 or not (kinds := _numpy_kinds(dtypes.pop())):
        return None
    array = frame.to_numpy()
    return array if array.dtype.kind in kinds else None  # nulls may have turned it into something else


def column_values(name: str, column: "nw.Series[Any]") -> np.ndarray:
    """Nulls among numbers become NaN. The caller judges what is not a number."""
    dtype = column.dtype
    if dtype in (nw.Categorical, nw.Enum):
        raise TypeError(f"{name} is categorical, not real numbers; {ENCODE}")
    if dtype in (nw.Struct, nw.List):
        raise TypeError(f"{name} holds nested values, not real numbers; give each number a column of its own")
    kinds = _numpy_kinds(dtype)
    inexact = (dtype.is_numeric() and not kinds) or (kinds not in ("", "f") and column.null_count())
    return (column.cast(nw.Float64) if inexact else column).to_numpy()


def label_values(column: "nw.Series[Any]") -> np.ndarray:
    """A null is None, and no integer is rounded."""
    as_objects = column.null_count() or column.dtype in (nw.Categorical, nw.Int128, nw.UInt128)
    return np.fromiter(column.to_list(), object, len(column)) if as_objects else column.to_numpy()


def categories_of(column: "nw.Series[Any]") -> Categories | None:
    """For the labels that the column's library tells apart faster than NumPy, or has an order for."""
    native, dtype = column.to_native(), column.dtype
    if is_pandas(native, "Series"):  # narwhals finds the codes seven times slower, and would lose a time's zone
        if isinstance(native.dtype, np.dtype):
            return None
        found = sys.modules["pandas"].Categorical(native)
        return Categories(found.categories.to_numpy(), found.codes, found.ordered)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return None
    if ordered := dtype == nw.Enum:
        distinct = column.unique().sort()
    else:
        ordered = column.implementation.is_pyarrow() and nw.is_ordered_categorical(column)
        distinct = column.cat.get_categories() if ordered else column.unique()
    labels = {place: label for place, label in enumerate(distinct.to_list()) if label is not None}
    if not labels:
        return None
    codes = column.replace_strict(list(labels.values()), list(labels), return_dtype=nw.Int64).fill_null(-1)
    return Categories(distinct.to_numpy(), codes.to_numpy(), ordered)


def _numpy_kinds(dtype: Any) -> str:
    """The kinds of NumPy dtype that hold such numbers as they are."""
    if dtype in (nw.Int128, nw.UInt128):
        return ""
    return "f" if dtype.is_float() else "iu" if dtype.is_integer() else "b" if dtype == nw.Boolean else ""


def _is_instance(value: object, library: str, *kinds: str) -> bool:
    if type(value) in _PLAIN or (module := sys.modules.get(library)) is None:
        return False
    return isinstance(value, attrgetter(*kinds)(module))
