"""Remember how a call on the CPU was served, for the next one whose tensors differ only in their numbers.

Checking the shapes and choosing a kernel take several times as long as a small fit or prediction.
Both depend on the call's form alone: its settings, and each tensor's dtype, shape and strides.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import threads
from .transforms import is_forward_mode, is_lazy, is_traced, outside_dynamo, refuse_tracing

# A plan takes about a kilobyte, and holds no data.
MAX_PLANS = 1024

Plan = Callable[..., Any]
_plans: dict[Hashable, Plan | None] = {}


def run(
    tensors: tuple[Tensor | None, ...], settings: tuple[Any, ...], make: Callable[[], Plan | None], *more: Any
) -> Any:
    """What the plan returns for these tensors, or None if the call needs the general route.

    `settings` can be hashed. `make` is called for each new form; it checks the call, and raises if it is bad.
    `more` goes to the plan as well, but is no part of the form.
    """
    return None if is_traced() or is_forward_mode() else _run(tensors, settings, make, more)


@outside_dynamo
def _run(
    tensors: tuple[Tensor | None, ...], settings: tuple[Any, ...], make: Callable[[], Plan | None], more: Any
) -> Any:
    form: list[Any] = [settings, threads.available()]
    for t in tensors:
        if t is None:
            form.append(None)
        elif (
            type(t) is Tensor
            and t.is_cpu
            and t.layout is torch.strided
            and not (t.is_nested or is_lazy(t) or (t.requires_grad and torch.is_grad_enabled()))
        ):
            form += t.dtype, t.shape, t.stride()
        else:
            if type(t) is not Tensor and not t.is_meta:  # a kernel must not get a model of fake tensors
                refuse_tracing("a call outside FakeTensorMode", t)
            return None
    plan = remember(tuple(form), make)
    return plan and plan(*tensors, *more)


def remember(form: Hashable, make: Callable[[], Any]) -> Any:
    """What `make` returned when this form was first seen."""
    plan = _plans.get(form, make)
    if plan is make:
        plan = _plans[form] = make()
        if len(_plans) > MAX_PLANS:
            _plans.clear()
    return plan
