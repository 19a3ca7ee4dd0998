"""The result of a fit."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import kernels, plans, prediction, scoring
from .arguments import NAN_POLICIES, check_choice, to_design, to_problem, to_tensors
from .inputs import ArrayLike, Names, pick_columns, to_tensor
from .problem import Problem
from .solution import Planes, Solution
from .transforms import in_memory, refuse_tracing

FORMAT_VERSION = 1


class LinearModel:
    """One fitted regression, or a batch of them. `torchlinreg.fit` returns it.

    B stands for the batch dimensions. The axis K is there only if `y` had it.

    Attributes:
        coef: (B, D) or (B, D, K).
        intercept: (B,) or (B, K); zeros for a fit without one.
        feature_names: the columns of the DataFrame that was fitted, or None.
    """

    # In the order of the pytree's leaves. See `Solution` for the three private ones.
    _TENSORS: ClassVar[tuple[str, ...]] = ("coef", "intercept", "_centre", "_level", "_counts")
    # What else a copy of the model must carry. It can be compared and hashed.
    _CONTEXT: ClassVar[tuple[str, ...]] = ("feature_names",)

    def __init__(self, solution: Solution, many_targets: bool, feature_names: Names | None) -> None:
        coef, intercept, self._centre, self._level, self._counts = solution
        if many_targets:
            coef = coef.mT
        elif coef.ndim == self._level.ndim:  # a plan has dropped the axis K already
            coef, intercept = coef.squeeze(-2), intercept.squeeze(-1)
        self.coef, self.intercept = coef, intercept
        self.feature_names = feature_names

    def __init_subclass__(cls) -> None:
        _register(cls)

    @property
    def batch_shape(self) -> torch.Size:
        return self._level.shape[:-2]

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
        if not isinstance(X, Tensor):
            X = to_tensor("X", pick_columns(X, self.feature_names), self.coef.device)
        return self._apply("predictions", X, None, None, "propagate")

    def residuals(self, X: ArrayLike, y: ArrayLike) -> Tensor:
        """`y - predict(X)`, without the rounding of the prediction."""
        return self._apply("residuals", *self._tensors(X, y, None), "propagate")

    def mse(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """`sum(weights * residuals²) / sum(weights)`, shaped like `intercept`."""
        return self._apply("mse", *self._tensors(X, y, weights), nan_policy)

    def r2(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """`1 - mse / (the weighted variance of y)`, shaped like `intercept`; NaN for constant y."""
        return self._apply("r2", *self._tensors(X, y, weights), nan_policy)

    def to_module(self) -> torch.nn.Linear:
        """A `torch.nn.Linear` with a copy of these weights."""
        refuse_tracing("to_module")
        if self.batch_shape:
            raise ValueError(
                f"to_module needs one model, but this is a batch of shape {tuple(self.batch_shape)}; "
                "pick one first, as in model[0].to_module()"
            )
        weight = self._planes().coef.detach().clone()
        # On the meta device, so that initialising it draws no random numbers.
        module = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        module.weight = torch.nn.Parameter(weight)
        module.bias = torch.nn.Parameter(self.intercept.detach().reshape(-1).clone())
        return module

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The model on another device or in another floating dtype, as `Tensor.to` takes them."""
        like = self.coef.new_empty(0).to(*args, **kwargs)
        if like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a model's dtype must be float32 or float64, got {like.dtype}")
        moved = self._map(lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))
        if like.dtype != self.coef.dtype:  # the offset makes up for the newly rounded centre
            coef, centre, level = self._planes()
            rise = ((centre.to(like.dtype) - centre) * coef).sum(-1)
            base = level[..., 0].to(like.dtype)
            moved._level = torch.stack([base, (level[..., 0] - base) + level[..., 1] + rise], -1).to(like)
        return moved

    def __getitem__(self, index: Any) -> Self:
        """Some of the batch, indexed as a tensor of shape `batch_shape` would be."""
        if not self.batch_shape:
            raise TypeError("this model has no batch dimensions to index")
        index = index if isinstance(index, tuple) else (index,)
        index = index if any(item is ... for item in index) else (*index, ...)
        dims = len(self.batch_shape)
        return self._map(lambda t: t[(*index, *[slice(None)] * (t.ndim - dims))])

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

    def __getstate__(self) -> dict[str, Any]:
        # Cloned, or one model of a batch would take the whole batch's storage along.
        tensors = {name.lstrip("_"): getattr(self, name).detach().clone() for name in self._TENSORS}
        return {"format_version": FORMAT_VERSION, "feature_names": self.feature_names, **tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"this model was saved in format {state['format_version']}, and this torchlinreg "
                f"reads formats up to {FORMAT_VERSION}; upgrade torchlinreg"
            )
        self.__dict__.update({name: state[name.lstrip("_")] for name in self._TENSORS})
        self.feature_names = state["feature_names"]

    @property
    def _many_targets(self) -> bool:
        return self.coef.ndim == self._level.ndim

    def _like_y(self, by_target: Tensor) -> Tensor:
        return by_target if self._many_targets else by_target.squeeze(-1)

    def _planes(self) -> Planes:
        coef = self.coef.mT if self._many_targets else self.coef.unsqueeze(-2)
        if coef.shape != (*self._level.shape[:-1], self._centre.shape[-1]):  # a kernel would read past its end
            raise ValueError(
                f"model.coef has been given the shape {tuple(self.coef.shape)}, which is not that of the fit; "
                "to take some of a batch, index the model, as in model[0]"
            )
        return Planes(in_memory(coef), self._centre, self._level)

    def _tensors(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> tuple[Tensor, Tensor, Tensor | None]:
        if isinstance(X, Tensor):
            return to_tensors(X, y, weights)
        return to_tensors(pick_columns(X, self.feature_names), y, weights, self.coef.device)

    def _apply(self, kind: str, X: Tensor, y: Tensor | None, weights: Tensor | None, nan_policy: str) -> Tensor:
        """`kind` is one of those of `Backend.fused_evaluate`."""

        def lined_up() -> "tuple[Problem, Planes]":
            if y is not None:
                return self._data(X, y, weights, nan_policy)
            return self._line_up(to_problem(X, to_design(X, X.device).detach()[..., :0])[0])

        def plan() -> "plans.Plan | None":
            problem, planes = lined_up()
            if kind not in scoring.SCORES:
                prediction.check_size(problem, planes)
            return kernels.backend_for(problem).plan_evaluation(problem, planes, kind, self._many_targets)

        check_choice("nan_policy", nan_policy, NAN_POLICIES)
        if planned := plans.run((X, y, weights, self.coef, self._centre, self._level), (kind, nan_policy), plan):
            result, finite = planned
            if not finite:
                scoring.explain(lined_up()[0], result if self._many_targets else result[..., None], nan_policy)
            return result
        if kind in scoring.SCORES:
            return self._like_y(scoring.score(*lined_up(), nan_policy, r2=kind == "r2"))
        return self._like_y(prediction.evaluate(*lined_up()))

    def _data(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, nan_policy: str) -> tuple[Problem, Planes]:
        return self._line_up(self._problem(X, y, weights, nan_policy))

    def _problem(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, nan_policy: str) -> Problem:
        problem, _ = to_problem(*self._tensors(X, y, weights), nan_policy=nan_policy, many_targets=self._many_targets)
        if problem.targets != self._level.shape[-2]:
            raise ValueError(
                f"y has {problem.targets} targets, but the model has {self._level.shape[-2]}; "
                "pass the same targets as in the fit"
            )
        return problem

    def _line_up(self, problem: Problem) -> tuple[Problem, Planes]:
        if problem.features != self._centre.shape[-1]:
            raise ValueError(
                f"X has shape {tuple(problem.X.shape)}, but the model has "
                f"{self._centre.shape[-1]} features; pass the same columns as in the fit"
            )
        if problem.device != self.coef.device:
            raise ValueError(
                f'X is on {problem.device}, but the model on {self.coef.device}; use model.to("{problem.device}")'
            )
        return prediction.line_up(problem, self._planes())

    def _leaves(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._TENSORS]

    def _context(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._CONTEXT)

    @classmethod
    def _from_leaves(cls, leaves: Any, context: tuple[Any, ...]) -> Self:
        model = cls.__new__(cls)
        model.__dict__.update(zip((*cls._TENSORS, *cls._CONTEXT), (*leaves, *context), strict=True))
        return model

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._from_leaves(map(function, self._leaves()), self._context())


def _register(cls: type[LinearModel]) -> None:
    """Make a model class a pytree, and let `torch.load` read it with its default settings."""
    pytree.register_pytree_node(
        cls,
        lambda model: (model._leaves(), model._context()),
        cls._from_leaves,
        serialized_type_name=f"torchlinreg.{cls.__name__}",
        flatten_with_keys_fn=lambda model: (
            [(pytree.GetAttrKey(name), getattr(model, name)) for name in cls._TENSORS],
            model._context(),
        ),
    )
    torch.serialization.add_safe_globals([cls])


_register(LinearModel)


class DescentModel(LinearModel):
    """A model from gradient descent. It has no `rank`.

    Attributes:
        converged: (B,), whether each problem ended within the tolerance of the closed form.
    """

    _TENSORS = (*LinearModel._TENSORS, "_losses", "converged")

    def __init__(
        self, solution: Solution, many_targets: bool, feature_names: Names | None,
        losses: Tensor, converged: Tensor,
    ) -> None:  # fmt: skip
        super().__init__(solution, many_targets, feature_names)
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
