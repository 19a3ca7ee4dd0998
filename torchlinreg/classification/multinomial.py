"""`fit_multinomial` and its model."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..derivatives import refuse
from ..glm.minimum import check_outcomes
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import check_ridge, to_problem
from ..inputs.axes import Axes, Axis, keys
from ..inputs.containers import HALF_OR_SINGLE, ArrayLike
from ..inputs.faults import raise_first_fault
from ..inputs.labels import LabelTable
from ..inputs.memory import check_room
from ..kernels.portable import scores
from ..model import LinearModel, prediction, scoring
from ..problem import Problem, edits
from ..problem.solution import UNSETTLED, Solution
from ..runtime.host import needs_float64
from ..runtime.progress import progress_bar
from ..runtime.transforms import never_compiled, refuse_tracing, to_numpy
from ..solvers import multinomial
from ..solvers.reweighting import Outcome
from .classes import classified, encode, to_classes

REASONS = {
    Outcome.SEPARABLE: "planes separate some of the classes{where}, as they do in most linear probes, so the "
    "coefficients grow without limit; pass a ridge above 0, such as ridge=1.0",
    Outcome.RUNNING: f"the fit did not converge in {multinomial.MAX_STEPS} steps{{where}}, because the classes are "
    "nearly separable, the columns nearly collinear, or some values or weights far larger than the rest; "
    "pass a larger ridge, or clip those",
}


class MultinomialModel(LinearModel):
    """A plane for each of C classes, whose softmax gives their chances. `torchlinreg.fit_multinomial` returns it.

    `coef` is (B, D, C) and `intercept` (B, C). `rank`, `n_rows` and `converged` are (B,).
    """

    _TENSORS = (*LinearModel._TENSORS, "converged")
    _CONTEXT = (*LinearModel._CONTEXT, "_classes")
    _Y_IS_A_QUANTITY = False

    def __init__(self, solution: Solution, axes: Axes, classes: np.ndarray, converged: Tensor) -> None:
        super().__init__(solution, True, axes._replace(target=Axis(None, keys(classes))))
        self._classes, self.converged = LabelTable(classes), converged

    @property
    def classes(self) -> np.ndarray:
        """(C,), the labels that the planes stand for, which all problems share."""
        return self._classes.values.copy()

    @property
    def rank(self) -> Tensor:
        return self._counts[..., 0, 0]

    @property
    def n_rows(self) -> Tensor:
        return self._counts[..., 0, 1]

    def decision_function(self, X: ArrayLike) -> Tensor:
        """`X @ coef + intercept`, the logits, as (B, N, C)."""
        return super().predict(X)

    def predict_proba(self, X: ArrayLike) -> Tensor:
        """The chances of the classes, as (B, N, C)."""
        logits, missing = _without_missing(self.decision_function(X))
        return logits.softmax(-1).masked_fill(missing, math.nan)

    def predict(self, X: ArrayLike) -> Any:
        """The likeliest labels (B, N): a tensor if the classes are numbers, and else a NumPy array."""
        best, positions = self.decision_function(X).detach().max(-1)
        classes, missing = self._classes.values, best.isnan()
        if classes.dtype.kind == "f":
            return torch.tensor(classes, device=best.device)[positions].masked_fill(missing, math.nan)
        refuse_tracing(f"predict with labels of {classes.dtype}, unlike decision_function,", best)
        if missing.any():
            raise ValueError(
                f"X or the model holds NaN, for which labels of {classes.dtype} have no value; "
                "use predict_proba, or fit on floating-point labels to get NaN predictions"
            )
        if classes.dtype.kind in "bi":
            return torch.tensor(classes, device=best.device)[positions]
        return classes[to_numpy(positions)]

    def error(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """The weighted share (B,) of the rows that are misclassified."""
        return self._mean(X, y, weights, nan_policy, entropy=False)

    def cross_entropy(
        self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """The weighted mean (B,) of -log(the chance of the true label)."""
        return self._mean(X, y, weights, nan_policy, entropy=True)

    def residuals(self, *data: Any, **options: Any) -> NoReturn:
        """Not for a classifier, like `mse` and `r2`."""
        raise TypeError("a classifier has no residuals, mse or r2; use error(X, y), or decision_function(X)")

    mse = r2 = residuals

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"classes": self._classes.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._classes = LabelTable.from_state(state["classes"])

    @never_compiled
    def _mean(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, nan_policy: str, entropy: bool) -> Tensor:
        X, y, weights = align(self._axes, False, X=X, y=y, weights=weights).values
        labels, codes = encode(y, X if isinstance(X, Tensor) else self.coef)
        problem, _ = to_problem(X, codes, weights, nan_policy=nan_policy, many_targets=False, home=self.coef.device)
        dtype = torch.promote_types(self.coef.dtype, _dtype_for(problem.X))
        problem, predictor, intercept = self._line_up(classified(problem, labels, self._classes.values)[0])
        predictor = edits.checked(predictor, intercept)

        def losses(run: Problem, _: slice) -> Tensor:
            design = replace(run, y=run.y[..., :0], targets=0)
            logits, missing = _without_missing(prediction.evaluate(design, predictor))
            y = (run.y if run.index is None else run.take(run.y)).expand_as(missing)
            own = y.nan_to_num(0.0).long()
            found = -logits.log_softmax(-1).gather(-1, own) if entropy else (logits.argmax(-1, True) != own).double()
            return found.masked_fill(missing | y.isnan(), math.nan)

        recorded = prediction.is_recorded(problem, predictor)
        found = scores.summed(problem, losses, False, recorded, more_numbers=3 * len(self._classes.values))
        scoring.explain(problem, found, nan_policy)
        return found[..., 0].to(dtype)


def _without_missing(logits: Tensor) -> tuple[Tensor, Tensor]:
    """With zeros in the rows (B, N, 1) that have no chances, so that those pass zero gradient back."""
    missing = ~logits.detach().amax(-1, keepdim=True).isfinite()
    return logits.masked_fill(missing, 0.0), missing


def _dtype_for(X: Tensor) -> torch.dtype:
    """That of the results. Labels have no say in it."""
    return torch.float32 if X.dtype in HALF_OR_SINGLE else torch.float64


@needs_float64
@never_compiled
def fit_multinomial(
    X: ArrayLike,
    y: ArrayLike,
    *,
    classes: ArrayLike = None,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
    progress: bool = False,
) -> MultinomialModel:
    """Fit one logistic regression with any number of classes, such as a linear probe, or a batch of them.

    Each problem minimises `sum(weights * cross_entropy) + ridge / 2 * sum(coef²)`, where the chances of the classes
    are the softmax of `X @ coef + intercept`. `coef` and `intercept` each sum to 0 over the classes. A class that a
    problem lacks has the intercept -inf there. The fit cannot be differentiated.

    Args:
        X, intercept, weights, nan_policy: as in `fit`.
        y: (B, N) labels: whole numbers, text or categories.
        classes: the labels in the order that the model should have. By default those in the rows used, sorted.
        ridge: a number or (B,); scikit-learn's `1 / C`. With many features it must nearly always be above 0.
        progress: whether to count the steps on the standard error stream.

    Raises:
        ConvergenceError: if a problem has no minimum, because planes separate some classes and there is no ridge.
            The error's `model` has the answers of all other problems, and `model.converged` says which those are.

    Example:
        >>> import torchlinreg as tlr
        >>> X, y = [[0], [0], [0], [0], [1], [1], [1], [1]], ["a", "a", "b", "c", "a", "b", "c", "c"]
        >>> model = tlr.fit_multinomial(X, y)
        >>> model.predict_proba([[0]]), model.predict([[0], [1]]).tolist()
        (tensor([[0.5000, 0.2500, 0.2500]], dtype=torch.float64), ['a', 'c'])
    """
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    refuse_tracing("fit_multinomial", X, y)
    labels, codes = encode(y, X if isinstance(X, Tensor) else weights)
    problem, many_targets = to_problem(X, codes, weights, ridge, intercept, nan_policy, axes=axes)
    if many_targets:
        raise ValueError(
            f"y has shape {tuple(codes.shape)}, but must hold one label for each row of X {tuple(problem.X.shape)}, "
            "as (..., N); pass y.squeeze(-1) for one column, y.argmax(-1) for one-hot rows, or X[None] for a batch of "
            "labels over one design"
        )
    refuse(problem, "fit_multinomial")
    if isinstance(problem.penalty.ridge, Tensor):  # which has not been checked yet if it is on a GPU
        check_ridge(problem.penalty.ridge)
    problem, classes = classified(problem, labels, None if classes is None else to_classes(classes))
    if not len(classes):
        raise_first_fault(problem, torch.ones(problem.count, 1, dtype=torch.bool), nan_policy, certain=False)
        raise ValueError("y has no label in a row that is used, so there are no classes; pass some rows, or classes")
    problem, origin = origins.subtract(replace(problem, dtype=_dtype_for(problem.X)), targets=False)
    size = 8 * problem.count * len(classes) * (problem.features + 8)
    check_room("the model", size, problem.device, X=problem.X, y=problem.y, weights=problem.weights)
    with progress_bar(progress, "fit_multinomial", None, "steps") as report:
        solution, outcomes = multinomial.solve(problem, len(classes), report)
    if (spoilt := (unsettled := solution.rank == UNSETTLED) & (solution.counts[..., 1] > 0)).any():
        raise_first_fault(problem, spoilt, nan_policy, certain=True)
    solution.rank.masked_fill_(unsettled, 0)
    solution, outcomes = origin.restore(solution.reshaped(*problem.batch)), outcomes.view(problem.batch)
    model = MultinomialModel(solution, axes, classes, outcomes == Outcome.CONVERGED)
    check_outcomes(outcomes[..., None], model, REASONS, many_targets=False)
    return model
