"""Compute on the CPU for a device that has no float64, and take the results back there."""

import functools
from types import FunctionType
from typing import Any, Self, cast

import torch
from torch import Tensor

from . import devices
from .devices import CPU
from .transforms import Function

# These methods make or pick an object and compute nothing, so they run wherever it lies.
_MOVES = {"to", "cpu", "cuda", "detach", "to_module", "loc", "latest"}


def needs_float64(function: Function) -> Function:
    """Move the arguments from a device without float64 to the CPU, and the results back, but for those in float64.

    Both moves are differentiable.
    """

    def call(*arguments: Any, **options: Any) -> Any:
        home = _home(arguments) or (options and _home(tuple(options.values())))
        if not home:
            return function(*arguments, **options)
        moved = _placed(arguments, CPU)
        try:
            result = function(*moved, **{name: _placed(value, CPU) for name, value in options.items()})
        except RuntimeError as error:
            if "model" in vars(error):  # the last iterate of a fit that did not converge
                vars(error)["model"] = _placed(vars(error)["model"], home)
            raise
        if isinstance(result, KeptOnHost) and moved and result is moved[0]:  # a method that changes its object
            arguments[0]._home = home
            return arguments[0]
        return _placed(result, home)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # Dynamo limits the compilations of each code
    return cast(Function, functools.wraps(function)(call))


def _computes(name: str) -> bool:
    return not name.startswith("_") and name not in _MOVES


class Placed:
    """An object that lies on a device, as a tensor does. Its public methods get `needs_float64`."""

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if isinstance(member, FunctionType) and _computes(name):
                setattr(cls, name, needs_float64(member))

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError

    def _on(self, device: torch.device) -> Self:
        """On the CPU, or on a device without float64."""
        raise NotImplementedError


class KeptOnHost(Placed):
    """It holds float64 numbers, so these stay on the CPU. Only the results of its methods and properties move."""

    __slots__ = ("_home",)  # outside `__dict__`, which `_on` shares
    _home: torch.device

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, member in list(vars(cls).items()):
            if isinstance(member, property | functools.cached_property) and _computes(name):
                setattr(cls, name, property(needs_float64(member.__get__), doc=member.__doc__))

    @property
    def _device(self) -> torch.device:
        return getattr(self, "_home", CPU)

    def _on(self, device: torch.device) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__, twin._home = self.__dict__, device
        return twin


def lacks_float64(device: torch.device) -> bool:
    return device != CPU and device.type in devices.WITHOUT_FLOAT64


def _placed(value: Any, device: torch.device) -> Any:
    """`value` on the way to the CPU or back. What lies on a third device stays there."""
    if isinstance(value, Tensor):
        stays = value.dtype in (torch.float64, torch.complex128) or not _travels(value.device)
        return value if stays else value.to(device)
    if isinstance(value, Placed):
        return value._on(device) if _travels(value._device) else value
    if isinstance(value, tuple) or (type(value) is list and _home(value)):
        return getattr(value, "_make", type(value))([_placed(item, device) for item in value])
    return value


def _travels(device: torch.device) -> bool:
    return device == CPU or lacks_float64(device)


def _home(values: tuple[Any, ...] | list[Any]) -> torch.device | None:
    """The first device without float64 among these arguments. Of a sequence, such as `bounds`, two items count."""
    for value in values:
        if isinstance(value, Tensor):
            if not value.is_cpu and lacks_float64(value.device):
                return value.device
        elif isinstance(value, Placed):
            if lacks_float64(device := value._device):
                return device
        elif type(value) in (tuple, list) and (found := _home(value[:2])):
            return found
    return None
