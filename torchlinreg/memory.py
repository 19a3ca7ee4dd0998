"""Refuse a result that cannot fit, before the system starts to swap or kills the process."""

import os

import torch
from torch import Tensor

from .problem import Problem
from .transforms import is_traced

# No machine is smaller than this, so smaller results need no look.
SURELY_FITS = 2**30


def check_room(what: str, size: int, device: torch.device, **arguments: Tensor | None) -> None:
    """`size` is in bytes. Only the host is checked: a GPU refuses an allocation by itself, at once."""
    if is_traced() or size <= SURELY_FITS or device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory:
        shapes = ", ".join(f"{name} as {tuple(t.shape)}" for name, t in arguments.items() if t is not None)
        raise ValueError(
            f"{what} would take {size / 1e9:,.0f} GB, and this machine has {memory / 1e9:,.0f} GB. The call reads "
            f"{shapes}; if their batch dimensions broadcast by accident, line them up, and else split the batch"
        )


def check_model(what: str, problem: Problem, count: int, more_each: int = 0, **arguments: Tensor | None) -> None:
    """For `count` fits of the problem's features and targets, with `more_each` bytes more for each target."""
    item, features = problem.dtype.itemsize, problem.features
    size = count * (features * item + problem.targets * ((features + 3) * item + 16 + more_each))
    check_room(what, size, problem.X.device, X=problem.X, y=problem.y, weights=problem.weights, **arguments)
