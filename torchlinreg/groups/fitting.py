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
from ..inputs.penalties import NAMES, Bounds, check_min_rows, with_penalty
from ..runtime.host import needs_float64
from ..runtime.transforms import is_traced, never_compiled
from ..solvers.groups import solve_groups
from ..solvers.penalised import apply_min_rows
from . import GroupModel, refuse_batch


@needs_float64
@never_compiled
def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    lasso: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    min_rows: int = 1,
    nan_policy: str = "raise",
) -> GroupModel:
    """Fit one regression to the rows of each label. It is differentiable, like `fit`.

    Each group minimises the objective of `fit` over its own rows.

    Args:
        X: (N, D).
        y: (N,) or (N, K).
        groups: (N,) labels in any order: integers, strings, dates or categories. None may be missing. A frame of
            several key columns gives a label that is a tuple.
        intercept, weights, min_rows, nan_policy: as for `fit`.
        ridge, lasso: a number, (G,) or (G, K), in the order of the sorted labels or indexed by them.
        penalty_weights, bounds: as for `fit`, with (G, D) for each group's own.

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
    problem, many_targets = to_problem(X, y, weights, 0.0, intercept, nan_policy)
    refuse_batch(problem)
    check_min_rows(min_rows)
    labels, codes = encode("groups", groups, problem.rows, problem.device)
    # The penalty is checked as that of a batch with a problem for each group.
    by_group = problem.X.expand(len(labels), -1, -1), problem.y.expand(len(labels), -1, -1)
    known = axes._replace(batch=(Axis(None, labels),))
    batch = to_problem(*by_group, ridge=ridge, axes=known)[0]
    problem.penalty = with_penalty(batch, True, known, lasso, penalty_weights, bounds).penalty
    for name, term in zip(NAMES, problem.penalty, strict=True):
        if isinstance(term, Tensor) and len(term) not in (1, len(labels)):
            raise ValueError(f"{name} has {len(term)} values, but groups has one label; pass one for all groups")
    check_model(f"the model of {len(labels):,} groups", problem, len(labels))

    problem, origin = origins.subtract(problem, partial(origins.first_rows_of_groups, codes=codes, groups=len(labels)))
    recorded = derivatives.is_recording(problem) or is_traced() or not problem.penalty.is_plain
    solve = partial(derivatives.solve, solver="auto", nan_policy=nan_policy)
    solution = solve_groups(problem, codes, len(labels), nan_policy, recorded, solve)
    return GroupModel(apply_min_rows(origin.restore(solution), problem.penalty, min_rows), many_targets, axes, labels)
