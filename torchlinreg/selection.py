"""`ridge_cv`: choose the ridge by cross-validation."""

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from . import derivatives
from .inputs import origins
from .inputs.alignment import align
from .inputs.arguments import to_problem
from .inputs.axes import Axes
from .inputs.containers import ArrayLike, to_tensor
from .inputs.labels import encode
from .inputs.memory import check_model
from .model import LinearModel
from .problem import Problem
from .problem.penalty import Penalty
from .problem.solution import Solution
from .runtime import devices
from .runtime.transforms import never_compiled
from .solvers.cross_validation import validation
from .solvers.cross_validation.folds import Fold


class RidgeCVModel(LinearModel):
    """A ridge regression whose ridge was chosen by `torchlinreg.ridge_cv`.

    Attributes:
        ridge: the ridge that was chosen, shaped like `intercept`.
    """

    _TENSORS = (*LinearModel._TENSORS, "ridge", "_cv_mse")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, ridge: Tensor, errors: Tensor) -> None:
        super().__init__(solution, many_targets, axes)
        self.ridge, self._cv_mse = self._like_y(ridge), self._like_y(errors)

    @property
    def cv_mse(self) -> Tensor:
        """(A, B) or (A, B, K): for each ridge, the weighted mean squared error over all held-out rows."""
        return self._cv_mse.movedim(len(self.batch_shape), 0)


@never_compiled
def ridge_cv(
    X: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    folds: ArrayLike = None,
    per_target: bool = True,
    intercept: bool = True,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
    progress: bool = False,
) -> RidgeCVModel:
    """Fit with the ridge of least cross-validated error, chosen for each problem and each target.

    Each fit minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over its
    training rows. Of ridges with equal errors, the first is taken.

    Args:
        X: (B, N, D), tall or wide.
        y: (B, N) or (B, N, K).
        ridges: (A,), the candidates: finite and at least 0.
        folds: None for exact leave-one-out, a number of contiguous folds, or each row's fold, (N,).
        per_target: with False, a problem's targets share the ridge of least mean error.
        intercept, weights, nan_policy: as for `fit`. The weights also weigh the held-out errors.
        progress: show a progress bar.

    Returns:
        The fit of all rows, with `ridge` and `cv_mse`. It is NaN where no held-out row can be
        predicted from the others. It cannot be differentiated.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.arange(6.0)[:, None]
        >>> y = torch.stack([2 * X[:, 0], torch.tensor([1.0, -1, -1, 1, 1, -1])], 1)
        >>> tlr.ridge_cv(X, y, [0.5, 1000.0]).ridge.tolist()
        [0.5, 1000.0]
    """
    (X, y, weights, folds), axes, _ = align(X=X, y=y, weights=weights, folds=folds)
    problem, many_targets = to_problem(X, y, weights, 0.0, intercept, nan_policy)
    if not isinstance(per_target, bool):
        raise TypeError(f"per_target must be True or False, got {per_target!r}")
    candidates = _to_ridges(ridges, problem.device)
    derivatives.refuse(replace(problem, penalty=Penalty(candidates)), "ridge_cv")
    if problem.rows < 2:
        raise ValueError(f"X has {problem.rows} rows, but cross-validation needs at least 2; pass more, or use fit")
    check_model("the model with its errors", problem, problem.count, 8 * (1 + len(candidates)), ridges=candidates)
    held_out = None if folds is None else _to_folds(folds, problem)
    problem, origin = origins.subtract(problem)
    with _progress(progress, problem.count * problem.rows * problem.targets) as report:
        solution, chosen, errors = validation.solve(problem, candidates, held_out, per_target, nan_policy, report)
    solution = origin.restore(solution)
    return RidgeCVModel(solution, many_targets, axes, chosen.to(problem.dtype).contiguous(), errors.to(problem.dtype))


def _to_ridges(value: ArrayLike, device: torch.device) -> Tensor:
    ridges = to_tensor("ridges", value)
    if ridges.ndim != 1 or not len(ridges):
        raise ValueError(f"ridges has shape {tuple(ridges.shape)}; pass a list of candidates, such as [0.1, 1, 10]")
    if bad := [ridge for ridge in ridges.tolist() if not 0 <= ridge < math.inf]:
        raise ValueError(f"ridges must be finite and at least 0, got {float(bad[0])}")
    if ridges.is_cpu and device.type == "cuda":  # from page-locked memory, the host need not wait for the copy
        return devices.pinned(ridges.double()).to(device, non_blocking=True)
    return ridges.to(device).double()


def _to_folds(folds: ArrayLike, problem: Problem) -> list[Fold]:
    rows = problem.rows
    if isinstance(folds, numbers.Integral):
        if not 2 <= (count := int(folds)) <= rows:
            raise ValueError(f"folds must be from 2 to the {rows} rows of X, got {folds}; pass None for leave-one-out")
        size, longer = divmod(rows, count)
        return [slice(*pair) for pair in pairwise(fold * size + min(fold, longer) for fold in range(count + 1))]
    if not hasattr(folds, "__len__"):
        raise TypeError(f"folds must be None, a whole number of folds or each row's fold, got {folds!r}")
    labels, codes = encode("folds", folds, rows, problem.device)
    if len(labels) < 2:
        raise ValueError("folds puts all rows into one fold, which leaves none to train on; pass at least two")
    return list(codes.argsort(stable=True).split(codes.bincount().tolist()))


@contextmanager
def _progress(shown: bool, total: int) -> Iterator[validation.Report]:
    if not shown:
        yield lambda done: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="ridge_cv", unit=" held out", unit_scale=True) as bar:
        yield bar.update
