"""The back ends. Each is a module with some of the functions of `Backend`."""

import importlib.util
import os
from functools import cache
from typing import cast

import torch

from ..problem import Problem
from ..runtime import devices
from ..runtime.transforms import outside_dynamo
from . import portable
from .backend import Backend as Backend
from .fallback import CUDA_SWITCH, describe_error, warn_of_portable_route

# Older cards have no float64 matrix instructions, and the kernels are not compiled for them.
MIN_CAPABILITY = (8, 0)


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


@outside_dynamo
@cache
def load(name: str) -> Backend:
    """Import a back end on first use: Numba takes longer to load than all the rest."""
    module = importlib.import_module(f"{__name__}.{name}")
    for primitive in vars(Backend):
        if not primitive.startswith("_"):
            vars(module).setdefault(primitive, getattr(portable, primitive))
    return cast(Backend, module)
