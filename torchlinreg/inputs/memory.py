"""Refuse a result that cannot fit, before the system starts to swap or kills the process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from ..problem import Problem
from ..runtime.transforms import is_traced

# Torch itself takes more than this, so smaller results need no look.
SURELY_FITS = 2**27
# Linux lists a process's control groups in the first, and keeps their limits under the second.
OWN_GROUPS, GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_room(what: str, size: int, device: torch.device, **arguments: Tensor | None) -> None:
    """`size` is in bytes. Only the host is checked: a GPU refuses an allocation by itself, at once."""
    if is_traced() or size <= SURELY_FITS or device.type != "cpu" or not hasattr(os, "sysconf"):
        return
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min([physical, *_group_limits()])
    if size > memory:
        shapes = ", ".join(f"{name} as {tuple(t.shape)}" for name, t in arguments.items() if t is not None)
        limit = "this machine has" if memory == physical else "the memory limit of this container or job is"
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {limit} {memory / 1e9:,.1f} GB. The call reads "
            f"{shapes}; if their batch dimensions broadcast by accident, line them up, and else split the batch"
        )


def check_model(what: str, problem: Problem, count: int, more_each: int = 0, **arguments: Tensor | None) -> None:
    """For `count` fits of the problem's features and targets, with `more_each` bytes more for each target."""
    item, features = problem.dtype.itemsize, problem.features
    size = count * (features * item + problem.targets * ((features + 3) * item + 16 + more_each))
    if not is_traced() and size > SURELY_FITS:  # passing the arguments on would slow a small fit
        check_room(what, size, problem.X.device, X=problem.X, y=problem.y, weights=problem.weights, **arguments)


def _group_limits() -> Iterator[int]:
    """Those of the process's control group and of all above it, in version 1 or 2.

    A container may see only the lower end of that path, as the root.
    """
    with suppress(OSError):
        for line in os.fsdecode(OWN_GROUPS.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                name, own = "memory.limit_in_bytes" if controllers else "memory.max", PurePosixPath(group.lstrip("/"))
                for folder in own, *own.parents:
                    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                        yield int((GROUPS_ROOT / controllers / folder / name).read_text())
