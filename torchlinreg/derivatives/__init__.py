"""The closed form as a differentiable, traceable step.

`rule` gives first derivatives in reverse mode, for every solver and back end. `batches` hands it the problems, and
`inverse` solves with their Gram matrices, as `faces` does under a lasso or bounds. `replay` states the solution in
plain torch, for forward mode and higher orders. `operators` shows the fit and the rule to torch as opaque operators,
and `autograd` ties all that together.
"""

from ..inputs.penalties import NAMES
from ..problem import Problem
from ..problem.solution import Solution
from ..runtime.transforms import can_read, is_transformed, needs_derivative, refuse_tracing
from ..solvers import penalised
from .autograd import differentiable_fit


def solve(problem: Problem, solver: str, nan_policy: str) -> Solution:
    """`penalised.solve`, under whatever autograd or a transform is doing."""
    if is_recording(problem) or not can_read(problem.X):
        return differentiable_fit(problem, solver, nan_policy)
    return penalised.solve(problem, solver, nan_policy)


def is_recording(problem: Problem) -> bool:
    inputs = problem.X, problem.y, problem.weights, *problem.penalty
    return any(needs_derivative(value) for value in inputs if value is not None)


def refuse(problem: Problem, what: str) -> None:
    """Raise if the caller would expect a derivative of `what`, which has none, or has put it under a transform."""
    refuse_tracing(what, problem.X)
    inputs = problem.X, problem.y, problem.weights, *problem.penalty
    for name, value in zip(("X", "y", "weights", *NAMES), inputs, strict=True):
        if needs_derivative(value):
            raise ValueError(
                f"{name} requires grad, but {what} cannot be differentiated; "
                f"pass {name}.detach(), or call it inside torch.no_grad()"
            )
    if is_transformed():
        raise ValueError(f"{what} cannot run under a transform of torch.func; pass the batch dimensions to it directly")
