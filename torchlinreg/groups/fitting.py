"""`fit_groups`: one regression for each label of a long table."""

from functools import partial

from torch import Tensor

from .. import derivatives
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import to_problem
from ..inputs.axes import Axis
from ..inputs.containers import ArrayLike
from ..inputs.labels import encode
from ..inputs.memory import check_model
from ..runtime.transforms import is_traced, never_compiled
from ..solvers.groups import solve_groups
from . import GroupModel, refuse_batch


@never_compiled
def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
) -> GroupModel:
    """Fit one regression to the rows of each label. It is differentiable, like `fit`.

    Each group minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over its rows.

    Args:
        X: (N, D).
        y: (N,) or (N, K).
        groups: (N,) labels in any order: integers, strings, dates or categories. None may be missing.
        intercept, weights, nan_policy: as for `fit`.
        ridge: a number, (G,) or (G, K), in the order of the sorted labels, or a Series or frame indexed by them.

    Returns:
        A model with a batch of G fits, in the order of the sorted `model.labels`.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.tensor([[0.0], [0.0], [1.0], [1.0]])
        >>> model = tlr.fit_groups(X, torch.tensor([1.0, 0.0, 3.0, 5.0]), ["b", "a", "b", "a"])
        >>> model.labels.tolist(), model.coef[:, 0]
        (['a', 'b'], tensor([5., 2.]))
        >>> model.predict(X[2:], ["a", "b"])
        tensor([5., 3.])
    """
    (X, y, weights, groups), axes, _ = align(X=X, y=y, weights=weights, groups=groups)
    number = isinstance(ridge, float)  # any other ridge is checked once the groups are known
    problem, many_targets = to_problem(X, y, weights, ridge if number else 0.0, intercept, nan_policy)
    refuse_batch(problem)
    labels, codes = encode("groups", groups, problem.rows, problem.device)
    if not number:
        by_group = problem.X.expand(len(labels), -1, -1), problem.y.expand(len(labels), -1, -1)
        problem.penalty = to_problem(*by_group, ridge=ridge, axes=axes._replace(batch=(Axis(None, labels),)))[0].penalty
    if isinstance(problem.penalty.ridge, Tensor) and len(problem.penalty.ridge) not in (1, len(labels)):
        raise ValueError(f"ridge has {len(problem.penalty.ridge)} values, but groups has one label; pass a number")
    check_model(f"the model of {len(labels):,} groups", problem, len(labels))

    problem, origin = origins.subtract(problem, partial(origins.first_rows_of_groups, codes=codes, groups=len(labels)))
    recorded = derivatives.is_recording(problem) or is_traced()
    solve = partial(derivatives.solve, solver="auto", nan_policy=nan_policy)
    solution = solve_groups(problem, codes, len(labels), nan_policy, recorded, solve)
    return GroupModel(origin.restore(solution), many_targets, axes, labels)
