"""Make a model's predictions follow its visible `coef` and `intercept`, however those were changed.

A prediction starts from the hidden `centre` and `level` (see `Solution`), which hold digits that `intercept` lacks.
They count only while they agree with the visible numbers to within rounding. The values are compared on every call,
because nothing announces a write through `.data` or NumPy. The kernels compare them as they read them.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.transforms import is_traced, needs_derivative
from .formulas import judge_level
from .solution import Predictor
from .tolerances import EPS64


def tolerance(dtype: torch.dtype, features: int) -> float:
    """How far rounding moves `intercept + centre @ coef` from the level, as a share of the sizes of the terms.

    Storing them in `dtype` costs up to half of its eps, and each sum over the features some of float64's.
    """
    return torch.finfo(dtype).eps + (2 + math.sqrt(features)) * EPS64


def as_shown(stored: Predictor, intercept: Tensor, fitted_intercept: Tensor | None) -> Predictor:
    """The predictor with the slopes `stored.coef` and this `intercept` (B, K). The host never waits for a GPU.

    Gradients go to those two. Only a differentiable fit takes them through its own level, where they do not cancel far
    from zero: while `stored.coef` is such a fit's, `fitted_intercept` is the intercept that came with it.
    """
    coef, shown = stored.coef, intercept.unsqueeze(-1)
    predictor = Predictor(coef.detach(), stored.centre.detach(), stored.level.detach())
    intact = _is_intact(predictor, shown.detach())
    all_intact = coef.is_cpu and not is_traced() and bool(intact.all())  # on the CPU it costs nothing to look
    of_fit = None if fitted_intercept is None else stored.level + _gradient_of(intercept - fitted_intercept)
    if all_intact and of_fit is not None:
        return stored._replace(level=of_fit)

    _, centre, level = predictor if all_intact else _rebuilt(predictor, shown.detach(), intact)
    if is_traced() or needs_derivative(coef) or needs_derivative(intercept):
        level = level + _gradient_of(_value_at(centre, coef, shown).squeeze(-1)).to(level.dtype)
    return Predictor(coef, centre, level if of_fit is None else of_fit.where(intact, level))


def checked(stored: Predictor, intercept: Tensor | None) -> Predictor:
    """`as_shown` for the arguments of `Backend.evaluate`."""
    return stored if intercept is None else as_shown(stored, intercept.view(stored.level.shape[:-1]), None)


def in_dtype(predictor: Predictor, intercept: Tensor, dtype: torch.dtype) -> tuple[Predictor, Tensor]:
    """A predictor and its intercept (B, K) that predict the same, and still agree once they are cast to `dtype`."""
    coef, centre, level = (part.double() for part in predictor)
    if dtype.itemsize > predictor.level.itemsize:  # the intercept gains the digits that its rounding had lost
        lost = (level.sum(-1, keepdim=True) - _value_at(centre, coef, intercept.unsqueeze(-1))).detach()
        return predictor, intercept + lost.squeeze(-1).nan_to_num(0.0, 0.0, 0.0)
    # The offset makes up for the newly rounded centre and base.
    base, rise = level[..., 0].to(dtype), ((centre.to(dtype) - centre) * coef).sum(-1)
    return predictor._replace(level=torch.stack([base, (level[..., 0] - base) + level[..., 1] + rise], -1)), intercept


def _is_intact(predictor: Predictor, intercept: Tensor) -> Tensor:
    """(B, K, 1): whether the level is `intercept + centre @ coef` to within rounding, and all of them are finite."""
    coef, centre, level = predictor
    terms, (base, offset) = centre.double() * coef, level.split(1, -1)
    sums = terms.sum(-1, keepdim=True), terms.abs().sum(-1, keepdim=True)
    return judge_level(intercept.double(), base, offset, *sums, tolerance(level.dtype, coef.shape[-1]))


def _rebuilt(predictor: Predictor, intercept: Tensor, intact: Tensor) -> Predictor:
    """The fits that are not intact get the centre 0, unless they share one with a target that is."""
    coef, centre, level = predictor
    if centre.shape[-2] == coef.shape[-2]:
        return Predictor(coef, centre.where(intact, 0.0), level.where(intact, pad(intercept, (1, 0))))
    centre = centre.where(intact.any(-2, keepdim=True), 0.0)
    value = _value_at(centre, coef, intercept)
    base = value.to(level.dtype)
    rest = (value - base).nan_to_num(0.0, 0.0, 0.0).to(level.dtype)
    return Predictor(coef, centre, level.where(intact, torch.cat([base, rest], -1)))


def _gradient_of(value: Tensor) -> Tensor:
    """Zeros like the level, which hand the gradient of its offset on to `value` (B, K)."""
    return pad((value - value.detach()).nan_to_num(0.0).unsqueeze(-1), (1, 0))


def _value_at(centre: Tensor, coef: Tensor, intercept: Tensor) -> Tensor:
    centre = centre.to(torch.float64, copy=True)  # autograd cannot save a tensor from inference mode
    return intercept + (centre * coef).sum(-1, keepdim=True)
