"""The back ends. Each is a module with some functions of `Backend`; the solvers use no others."""

import importlib.util
import os
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor

from ..problem import Problem
from ..problem.solution import Method, Solution
from ..problem.statistics import Moments
from ..runtime import devices
from ..runtime.transforms import never_compiled
from . import portable
from .fallback import CUDA_SWITCH, describe_error, warn_of_portable_route
from .interface import classifiers, evaluation, inverses, products, qr, tables

# Older cards have no float64 matrix instructions, and the kernels are not compiled for them.
MIN_CAPABILITY = (8, 0)


class Backend(qr.Part, tables.Part, evaluation.Part, inverses.Part, classifiers.Part, products.Part, Protocol):
    """Non-finite data and bad weights give NaN, in their own problem or target only.

    Those that may return None are optional kernels, whose callers have a route in plain torch. But for
    those and `project`, a call gets as much as fits into the work space.
    """

    def fused_fit(self, problem: Problem, method: Method) -> tuple[Solution, bool] | None:
        """A whole rung of the ladder in one kernel, or None if there is none for this shape.

        The flag says that all of the solution is known to be settled.
        """

    def moments(self, problem: Problem) -> Moments:
        """One pass over the rows."""

    def residual_products(self, problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
        """A^T W (y - shift - A coef) for A = [1, X - shift]; it and `coef` are (b, K, 1 + D).

        If `compensated`, it is computed in double-double arithmetic, and rounded once.
        """


def backend_for(problem: Problem) -> Backend:
    if problem.X.is_cpu and problem.device.type == "cpu":
        return load("cpu")
    if problem.on_gpu and problem.X.device == problem.device:
        return load(_name_for_gpu(os.environ.get(CUDA_SWITCH) or "triton", problem.device))
    return load("portable")


@cache
def _name_for_gpu(choice: str, device: torch.device) -> str:
    if choice not in ("portable", "triton"):
        raise ValueError(f"the environment variable {CUDA_SWITCH} must be 'portable' or 'triton', got {choice!r}")
    if choice == "portable" or devices.capability(device) < MIN_CAPABILITY or not importlib.util.find_spec("triton"):
        return "portable"
    try:
        load("cuda")
    except Exception as error:
        warn_of_portable_route(f"the Triton kernels cannot be imported ({describe_error(error)})")
        return "portable"
    return "cuda"


@never_compiled
@cache
def load(name: str) -> Backend:
    """Import a back end on first use: Numba takes longer to load than all the rest.

    What it lacks is the portable back end's, or else returns None.
    """
    module = importlib.import_module(f"{__name__}.{name}")
    for part in qr, tables, evaluation, inverses, classifiers, products:
        for primitive, places in part.MODULES.items():
            own = [place for place in places if place.startswith(name) and getattr(module, "COMPILES", True)]
            place = next(iter(own or [place for place in places if place.startswith("portable")]), None)
            found = getattr(importlib.import_module(f"{__name__}.{place}"), primitive) if place else _no_kernel
            setattr(module, primitive, never_compiled(found) if own and name == "cpu" else found)
    for primitive in vars(Backend):
        if not primitive.startswith("_"):
            vars(module).setdefault(primitive, getattr(portable, primitive, _no_kernel))
    return cast(Backend, module)


def _no_kernel(*arguments: object) -> None:
    return None
