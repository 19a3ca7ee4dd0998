"""The result of a fit."""

from typing import Any, Self

import torch
from torch import Tensor

from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import describe_columns, to_design, to_problem
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike, to_tensor
from ..problem import Problem
from ..problem.membership import Membership
from ..problem.solution import Predictor, Solution
from ..runtime.transforms import is_traced, refuse_tracing
from . import prediction, scoring
from .coefficients import Coefficients


class LinearModel(Coefficients):
    """One fitted regression, or a batch of them. `torchlinreg.fit` returns it.

    B stands for the batch dimensions. The axis K is there only if `y` had it. `coef` and `intercept` may be
    edited, assigned or made leaves of autograd, and every method then uses the new values.
    """

    _Y_IS_A_QUANTITY = True

    @property
    def rank(self) -> Tensor | None:
        """The rank of each design, without the intercept, shaped like `intercept`."""
        return self._like_y(self._counts[..., 0])

    @property
    def n_rows(self) -> Tensor:
        """How many rows each fit used, shaped like `intercept`."""
        return self._like_y(self._counts[..., 1])

    def predict(self, X: ArrayLike) -> Tensor:
        """The predictions for `X` (B, N, D), as (B, N) or (B, N, K).

        They are more accurate than `X @ coef + intercept` where the data lies far from zero.
        """
        return self._apply(self._problem(self._design(X)))

    def residuals(self, X: ArrayLike, y: ArrayLike) -> Tensor:
        """`y - predict(X)`, without the rounding of the prediction."""
        return self._apply(self._problem(*self._data(X, y, None)))

    def mse(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """`sum(weights * residuals²) / sum(weights)`, shaped like `intercept`."""
        return self._apply(self._problem(*self._data(X, y, weights), nan_policy), "mse", nan_policy)

    def r2(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """`1 - mse / (the weighted variance of y)`, shaped like `intercept`; NaN for constant y."""
        return self._apply(self._problem(*self._data(X, y, weights), nan_policy), "r2", nan_policy)

    def to_module(self) -> torch.nn.Linear:
        """A `torch.nn.Linear` with a copy of these weights."""
        refuse_tracing("to_module")
        if self.batch_shape:
            raise ValueError(
                f"to_module needs one model, but this is a batch of shape {tuple(self.batch_shape)}; "
                "pick one first, as in model[0].to_module()"
            )
        weight = self._stored_predictor().coef.detach().clone()
        # On the meta device, so that initialising it draws no random numbers.
        module = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        module.weight = torch.nn.Parameter(weight)
        module.bias = torch.nn.Parameter(self.intercept.detach().reshape(-1).clone())
        return module

    def __getitem__(self, index: Any) -> Self:
        """Some of the batch, indexed as a tensor of shape `batch_shape` would be."""
        if not self.batch_shape:
            raise TypeError("this model has no batch dimensions to index")
        index = index if isinstance(index, tuple) else (index,)
        index = index if any(item is ... for item in index) else (*index, ...)
        dims = len(self.batch_shape)
        picked = self._map(lambda t: t[(*index, *[slice(None)] * (t.ndim - dims))])
        picked._axes = self._axes.indexed(index, dims)
        return picked

    def __repr__(self) -> str:
        facts = [f"batch={tuple(self.batch_shape)}"] * bool(self.batch_shape)
        facts.append(f"features={self._centre.shape[-1]}")
        facts += [f"targets={self._level.shape[-2]}"] * self._many_targets
        lines = [", ".join(facts)]
        if self.feature_names is not None and len(self.feature_names) <= 20:
            lines.append(f"feature_names={list(self.feature_names)}")
        for name in "coef", "intercept":
            tensor = getattr(self, name)
            shown = (
                repr(tensor) if tensor.numel() <= 40 else f"<{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}>"
            )
            lines.append(f"{name}={shown}".replace("\n", "\n" + " " * (len(name) + 3)))
        return f"{type(self).__name__}(\n  " + ",\n  ".join(lines) + "\n)"

    def _aligned(self, **data: ArrayLike) -> list[ArrayLike]:
        return align(self._axes, self._many_targets, **data).values

    def _design(self, X: ArrayLike) -> ArrayLike:
        return X if isinstance(X, Tensor) else self._aligned(X=X)[0]

    def _data(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
        if not (isinstance(X, Tensor) and isinstance(y, Tensor) and weights is None):
            X, y, weights = self._aligned(X=X, y=y, weights=weights)
        return X, to_tensor("y", y) if y is None else y, weights

    def _apply(
        self, problem: Problem, score: str | None = None, nan_policy: str = "propagate",
        members: Membership | None = None,
    ) -> Tensor:  # fmt: skip
        """What `Backend.evaluate` gives for these arguments, but differentiable, and shaped like the fit's `y`."""
        problem, predictor, intercept = self._line_up(problem, by_row=members is not None)
        if score:
            return self._like_y(scoring.score(problem, predictor, nan_policy, score == "r2", intercept, members))
        return self._like_y(prediction.evaluate(problem, predictor, intercept, members))

    def _problem(
        self, X: ArrayLike, y: ArrayLike = None, weights: ArrayLike = None, nan_policy: str = "propagate"
    ) -> Problem:
        """Without `y` it has no targets."""
        if y is None:
            design = to_design(X, self.coef.device)
            problem, _ = to_problem(design, design.detach()[..., :0])
            if design is not X:
                describe_columns(problem, X, None, keeps_cutoff=True)
            return problem
        home, many_targets = self.coef.device, self._many_targets
        problem, _ = to_problem(X, y, weights, nan_policy=nan_policy, many_targets=many_targets, home=home)
        if problem.targets != self._level.shape[-2]:
            raise ValueError(
                f"y has {problem.targets} targets, but the model has {self._level.shape[-2]}; "
                "pass the same targets as in the fit"
            )
        return problem

    def _line_up(self, problem: Problem, by_row: bool = False) -> tuple[Problem, Predictor, Tensor | None]:
        """`prediction.line_up`, and the intercept that the back end must check the predictor against, if any."""
        if problem.features != self._centre.shape[-1]:
            raise ValueError(
                f"X has shape {tuple(problem.X.shape)}, but the model has "
                f"{self._centre.shape[-1]} features; pass the same columns as in the fit"
            )
        if problem.device != self.coef.device:
            raise ValueError(
                f'X is on {problem.device}, but the model on {self.coef.device}; use model.to("{problem.device}")'
            )
        tensors = self._coef, self._intercept, self._level
        integers = origins.large_integers(problem, self._Y_IS_A_QUANTITY)
        if not (any(integers) or prediction.is_recorded(problem, tensors)) and self._is_plain():
            return *prediction.line_up(problem, self._stored_predictor(), by_row), self._intercept.contiguous()
        if not (is_traced() or self._coef.is_meta):  # a kernel must not get a model of fake tensors
            refuse_tracing("a call outside FakeTensorMode", *tensors)
        lined_up = prediction.line_up(problem, self._predictor(), by_row)
        return *(origins.for_evaluation(*lined_up, integers) if any(integers) else lined_up), None


class DescentModel(LinearModel):
    """A model from gradient descent. It has no `rank`.

    Attributes:
        converged: (B,), whether each problem ended within the tolerance of the closed form.
    """

    _TENSORS = (*LinearModel._TENSORS, "_losses", "converged")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, losses: Tensor, converged: Tensor) -> None:
        super().__init__(solution, many_targets, axes)
        self._losses, self.converged = losses.movedim(0, -1), converged

    @property
    def rank(self) -> None:
        return None

    @property
    def losses(self) -> Tensor:
        """(steps + 1, B): the MSE before the first step and after each, averaged over targets."""
        return self._losses.movedim(-1, 0)


class ConvergenceError(RuntimeError):
    """An iterative fit did not reach its tolerance. `model` holds the last iterate."""

    def __init__(self, message: str, model: LinearModel) -> None:
        super().__init__(message)
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.model)
