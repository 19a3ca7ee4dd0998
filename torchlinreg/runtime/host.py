"""Compute on the CPU for a device that has no float64, and take the results back there."""

import functools
from typing import Any, Self, cast

import torch
from torch import Tensor

from .devices import CPU, WITHOUT_FLOAT64
from .transforms import Function


class Placed:
    """A model or another object that lies on a device, as a tensor does."""

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError

    def _placed(self, device: torch.device) -> Self:
        """On the CPU, or as far as its dtypes allow on a device without float64."""
        raise NotImplementedError


def needs_float64(function: Function) -> Function:
    """Both moves are differentiable. Results in float64 stay on the CPU."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        home = _home((*arguments, *options.values()))
        if home is None:
            return function(*arguments, **options)
        try:
            return placed(function(*placed(arguments, CPU), **{k: placed(v, CPU) for k, v in options.items()}), home)
        except RuntimeError as error:
            if isinstance(model := getattr(error, "model", None), Placed):  # the last iterate of a failed fit
                vars(error)["model"] = model._placed(home)
            raise

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # Dynamo limits the compilations of each code
    return cast(Function, call)


def placed(value: Any, device: torch.device) -> Any:
    """`value` on the way to the CPU or back. What lies on a third device stays there."""
    if isinstance(value, Tensor):
        stays = value.dtype in (torch.float64, torch.complex128) or not _travels(value.device)
        return value if stays else value.to(device)
    if isinstance(value, Placed):
        return value._placed(device) if _travels(value._device) else value
    if isinstance(value, tuple):
        items = [placed(item, device) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def _travels(device: torch.device) -> bool:
    return device == CPU or device.type in WITHOUT_FLOAT64


def _home(values: tuple[Any, ...]) -> torch.device | None:
    """The first device without float64 among these arguments."""
    for value in values:
        if isinstance(value, Tensor):
            if not value.is_cpu and value.device.type in WITHOUT_FLOAT64:
                return value.device
        elif isinstance(value, Placed):
            if (device := value._device) != CPU and device.type in WITHOUT_FLOAT64:
                return device
        elif type(value) is tuple and (found := _home(value)) is not None:
            return found
    return None
