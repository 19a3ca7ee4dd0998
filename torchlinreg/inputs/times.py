"""Times and durations as users hold them become numbers that compare exactly."""

import datetime
import math
import numbers
import re
import sys
from fractions import Fraction
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from . import tables
from .containers import ArrayLike, to_tensor

_SECOND = 10**9
NANOSECONDS = {"W": 604_800 * _SECOND, "D": 86_400 * _SECOND, "h": 3600 * _SECOND, "min": 60 * _SECOND}
NANOSECONDS |= {"s": _SECOND, "ms": 10**6, "us": 1000, "ns": 1}
_DURATION = f"a timedelta, or text such as '30D' with one of the units {', '.join(NANOSECONDS)}"


class Times(NamedTuple):
    values: Tensor  # (N,), int64 or float64
    tick: Fraction | None  # of dates: how many nanoseconds a step of 1 is

    def length_of(self, name: str, value: Any) -> Fraction:
        """A duration for dates, or else a number, in steps of the `values`."""
        length, is_duration = to_length(name, value)
        if self.tick is None and is_duration:
            raise TypeError(f"{name} is the duration {value!r}, but times are numbers; pass a number in their units")
        if self.tick is not None and not is_duration:
            raise TypeError(f"{name} is the number {value!r}, but times are dates; pass {_DURATION}")
        return length / (self.tick or 1)


def to_times(times: ArrayLike, rows: int, device: torch.device) -> Times:
    """One number or date for each row. Dates with a zone count in UTC."""
    tick = None
    if isinstance(times, str):
        raise TypeError(f"times is the text {times!r}; pass a column with the time of each row, as in frame['date']")
    if not isinstance(times, Tensor):
        times = _to_array(times)
        if times.dtype.kind in "Mm":
            times = times.astype("M8[D]") if times.dtype in ("M8[Y]", "M8[M]") else times
            _refuse_missing(torch.from_numpy(np.asarray(np.isnat(times))))
            times, tick = times.astype(np.int64), _tick_of("times", times.dtype)
        elif times.dtype.kind in "SUT":
            raise TypeError("times holds text; pass numbers or dates, as from pandas.to_datetime")
    values = to_tensor("times", times).detach()
    if values.shape != (rows,):
        raise ValueError(
            f"times has shape {tuple(values.shape)}, but X has {rows} rows; pass one time for each row, as ({rows},)"
        )
    if values.is_floating_point():
        _refuse_missing(~values.isfinite())
    elif values.dtype is torch.uint64:  # moving all alike changes no difference
        values = values.view(torch.int64) ^ torch.iinfo(torch.int64).min
    return Times(values.to(device, torch.float64 if values.is_floating_point() else torch.int64, copy=True), tick)


def to_length(name: str, value: Any) -> tuple[Fraction, bool]:
    """A positive number or duration, and whether it is a duration. That is in nanoseconds."""
    value = value.to_timedelta64() if hasattr(value, "to_timedelta64") else value  # pandas' has nanoseconds
    value = value.item() if isinstance(value, Tensor) and not value.ndim else value
    length, is_duration = Fraction(0), True
    if isinstance(value, str):
        if not (found := re.fullmatch(rf"\s*(\d+\.?\d*)\s*({'|'.join(NANOSECONDS)})\s*", value)):
            raise ValueError(f"{name} is {value!r}; pass {_DURATION}. Months and years have no fixed length")
        length = Fraction(found[1]) * NANOSECONDS[found[2]]
    elif isinstance(value, datetime.timedelta):
        length = Fraction(value // datetime.timedelta(microseconds=1) * 1000)
    elif isinstance(value, np.timedelta64):
        length = length if np.isnat(value) else int(value.astype(np.int64)) * _tick_of(name, value.dtype)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        length, is_duration = Fraction(number) if 0 < number < math.inf else length, False
    else:
        raise TypeError(f"{name} must be a number or a duration, got {value!r}; a duration is {_DURATION}")
    if length <= 0:
        raise ValueError(f"{name} must be finite and above 0, got {value!r}")
    return length, is_duration


def _to_array(times: Any) -> np.ndarray:
    if isinstance(column := tables.as_table("times", times), nw.Series):
        if tables.is_pandas(native := column.to_native(), "Series") and native.dtype.name.startswith("period"):
            column = nw.from_native(native.dt.start_time, series_only=True)
        if column.null_count():
            _refuse_missing(torch.tensor(column.is_null().to_numpy()))
        if getattr(column.dtype, "time_zone", None):
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = column.to_numpy()
    if np.ma.is_masked(times):
        _refuse_missing(torch.tensor(times.mask))
    array = np.asarray(times)
    is_date = array.dtype.kind == "O" and any(isinstance(t, datetime.date | datetime.timedelta) for t in array.flat)
    return np.array([_to_numpy_time(t) for t in array.flat]).reshape(array.shape) if is_date else array


def _to_numpy_time(time: Any) -> Any:
    if (pandas := sys.modules.get("pandas")) and (isinstance(time, pandas.Timestamp | pandas.Timedelta)):
        return time.to_numpy()
    if isinstance(time, datetime.timedelta):
        return np.timedelta64(time)
    if time is None or time != time:
        return np.datetime64("NaT", "s")
    if getattr(time, "tzinfo", None):
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time)


def _tick_of(name: str, dtype: np.dtype[Any]) -> Fraction:
    unit, count = np.datetime_data(dtype)
    if unit in ("Y", "M", "generic"):
        raise ValueError(f"{name} has the dtype {dtype}, whose unit has no fixed length; pass days or a finer unit")
    finer = {"ps": Fraction(1, 10**3), "fs": Fraction(1, 10**6), "as": Fraction(1, 10**9)}
    return count * (finer.get(unit) or Fraction(NANOSECONDS["min" if unit == "m" else unit]))


def _refuse_missing(missing: Tensor) -> None:
    if missing.any():
        row = int(missing.flatten().nonzero()[0])
        raise ValueError(f"times is missing or not finite at row {row}; drop such rows, or give them a time")
