"""Connect the fit to autograd: by the rule for first derivatives in reverse mode, and by `replay` for all others.

A `jvp` rule on an `autograd.Function` gives silent zeros under forward-over-forward, so there is
none here: while forward mode is active, the derivatives come from `replay`'s plain operations.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..problem import Problem
from ..problem.solution import Fitted, Solution
from ..runtime.transforms import (
    below_autograd,
    can_read,
    has_tangent,
    in_memory,
    is_batched,
    is_forward_mode,
    is_traced,
    is_transformed,
)
from ..solvers import penalised
from . import batches, operators
from .operators import DATA_END, FITTED_END, Settings
from .replay import replay


def differentiable_fit(problem: Problem, solver: str, nan_policy: str) -> Solution:
    data, settings = operators.take_apart(problem, solver, nan_policy)
    if not is_forward_mode():
        eager = can_read(problem.X)
        return Solution(*(_EagerFit.apply(*data, settings, problem) if eager else _Fit.apply(*data, settings)))
    solution = Solution(*operators.fit(*_detached(data), *settings))
    coef, intercept, offset = ((t - t.detach()).to(problem.dtype) for t in _replay(data, solution, settings))
    level = solution.level + torch.nn.functional.pad(offset[..., None], (1, 0))
    return solution._replace(coef=solution.coef + coef, intercept=solution.intercept + intercept, level=level)


class _Fit(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        X: Tensor, y: Tensor, weights: Any, ridges: Any, lasso: Any, shares: Any, lower: Any, upper: Any,
        settings: Settings,
    ) -> Any:  # fmt: skip
        return operators.fit(X, y, weights, ridges, lasso, shares, lower, upper, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.settings, ctx.traced = inputs[DATA_END], True
        ctx.save_for_backward(*inputs[:DATA_END], output[0], *output[2:])
        ctx.mark_non_differentiable(output[2], output[4])

    @staticmethod
    def backward(ctx: Any, d_coef: Tensor, d_intercept: Tensor, _: Any, d_level: Tensor, __: Any) -> Any:
        tensors = ctx.saved_tensors  # activation checkpointing allows one look
        data, saved, needs = tensors[:DATA_END], _detached(tensors[DATA_END:]), ctx.needs_input_grad[:DATA_END]
        given = in_memory(d_coef), in_memory(d_intercept)[..., None], in_memory(d_level)
        if is_forward_mode():
            found = _replayed_gradients(data, saved, given, needs, ctx.settings)
        elif torch.is_grad_enabled():
            found = _Gradients.apply(*data, *saved, *given, needs, ctx.settings)
        elif ctx.traced or is_traced() or any(map(is_batched, given)):
            found = operators.gradients(*data, *saved, *given, needs, *ctx.settings)
        else:  # without the dispatcher, which takes as long as a small problem
            problem = operators.put_together(data, ctx.settings)
            found = batches.gradients(problem, Fitted._make((*saved, *given)), needs, ctx.settings.solver)
        return *(gradient if need else None for gradient, need in zip(found, needs, strict=True)), None


class _EagerFit(torch.autograd.Function):
    """`_Fit` for plain autograd. What the transforms need would cost several times as much as a small fit.

    Its shapes may depend on the data: the targets keep a common centre wherever they turn out to have one.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        settings, problem = inputs[DATA_END:]
        output = tuple(part.contiguous() for part in penalised.solve(problem, settings.solver, settings.nan_policy))
        _Fit.setup_context(ctx, inputs, output)
        ctx.traced, ctx.shapes = False, [output[i].shape for i in (0, 1, 3)]
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, d_coef: Any, d_intercept: Any, _: Any, d_level: Any, __: Any) -> Any:
        """One zero stands for the gradients of the results that were not used."""
        given = d_coef, d_intercept, d_level
        used = next((gradient for gradient in given if gradient is not None), None)
        if used is None:
            return (None,) * len(ctx.needs_input_grad)
        zero = torch.zeros((), dtype=used.dtype, device=used.device)
        d_coef, d_intercept, d_level = (
            zero.expand(shape) if gradient is None else gradient
            for gradient, shape in zip(given, ctx.shapes, strict=True)
        )
        return *_Fit.backward(ctx, d_coef, d_intercept, None, d_level, None), None


class _Gradients(torch.autograd.Function):
    """The rule as a function of its own, so that it serves `create_graph` too. Its derivatives come from `replay`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return operators.gradients(*arguments[:-1], *arguments[-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.needs, ctx.settings = inputs[FITTED_END:]
        ctx.save_for_backward(*inputs[:FITTED_END])

    @staticmethod
    def backward(ctx: Any, *d_gradients: Tensor) -> Any:
        inputs, needs = ctx.saved_tensors, ctx.needs

        def first_order(*inputs: Any) -> list[Tensor]:
            found = _replayed_gradients(inputs[:DATA_END], inputs[DATA_END:-3], inputs[-3:], needs, ctx.settings)
            return [gradient for gradient, need in zip(found, needs, strict=True) if need]

        given = [gradient for gradient, need in zip(d_gradients, needs, strict=True) if need]
        return *_pull_back(first_order, inputs, ctx.needs_input_grad[:FITTED_END], given), None, None


def _attach(operator: Any, differentiable: Callable[..., Any]) -> None:
    """A traced graph holds the bare operator, which autograd would silently take for a constant.

    `torch.library.register_autograd` would still drop its tangents.
    """

    def with_autograd(*arguments: Any) -> Any:
        backward = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in arguments)
        if (backward and is_transformed()) or any(map(has_tangent, arguments)):
            raise ValueError(
                "a fit in a graph made by tracing has no derivative in forward mode or under torch.func; "
                "use backward, or take the derivative of the function itself"
            )
        if backward:
            return differentiable(*arguments)
        with below_autograd():
            return operator(*arguments)

    torch.library.impl(operator.name(), "Autograd", with_autograd)


_attach(operators.fit, lambda *given: _Fit.apply(*given[:DATA_END], Settings(*given[DATA_END:])))
_attach(
    operators.gradients, lambda *given: _Gradients.apply(*given[: FITTED_END + 1], Settings(*given[FITTED_END + 1 :]))
)


def _replay(data: Any, solution: Solution, settings: Settings) -> tuple[Tensor, ...]:
    problem = operators.put_together(data, settings)
    if not operators.has_targets_apart(problem) and (problem.targets <= 1 or problem.penalty.is_smooth):
        return replay(problem, solution, operators.root(*_detached(data), *settings))
    data = operators.take_apart(problem.target_by_target(), settings.solver, settings.nan_policy)[0]
    coef, intercept, offset = _replay(data, solution.targets_apart(), settings)
    return coef.squeeze(-2), intercept.squeeze(-1), offset.squeeze(-1)


def _replayed_gradients(data: Any, saved: Any, given: Any, needs: Any, settings: Settings) -> list[Any]:
    (coef, centre, level, counts), (d_coef, d_intercept, d_level) = saved, given
    solution = Solution(coef, level[..., 0], centre, level, counts)
    given = d_coef.double(), d_intercept[..., 0].double(), d_level[..., 1].double()
    return _pull_back(lambda *data: _replay(data, solution, settings), data, needs, given)


def _pull_back(function: Any, inputs: Any, needs: Any, given: Any) -> list[Any]:
    """The gradients of the needed inputs, and None for the others."""

    def of_needed(needed: dict[int, Tensor]) -> Any:
        return function(*(needed.get(i, value) for i, value in enumerate(inputs)))

    (found,) = torch.func.vjp(of_needed, {i: inputs[i] for i, need in enumerate(needs) if need})[1](given)
    return [found.get(i) for i in range(len(inputs))]


def _detached(tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]
