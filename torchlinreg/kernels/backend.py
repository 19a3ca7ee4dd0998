"""The primitives: all that a solver may ask of a back end."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from ..problem import Problem
from ..problem.loss import Loss
from ..problem.membership import Membership
from ..problem.penalty import Minimisers, PenalisedFits
from ..problem.ridge_path import LeaveOneOut, RidgePath
from ..problem.solution import Method, Predictor, Solution
from ..problem.statistics import (
    Adjoint,
    Elimination,
    GramFactor,
    Moments,
    Projector,
    RightSides,
    RoughMoments,
    ScoreSums,
    WhitenedFit,
)
from ..problem.triangle import Triangle
from ..problem.windows import WindowRule
from .portable.pocket import Examples


class Backend(Protocol):
    """`portable` has the reference for each, and stands in for any that a back end lacks.

    Data that is not finite and bad weights give NaN, in their own problem or target only. Unless it says otherwise,
    a primitive gets no more than fits into the work space.
    """

    # From rows to a statistic

    def moments(self, problem: Problem) -> Moments:
        """One pass over the rows."""

    def rough_gram(self, problem: Problem, shift: Tensor, may_merge: bool) -> RoughMoments:
        """One pass over any number of rows, whose products about `shift` (b, D + K) may be float32.

        If it `may_merge`, it can add several rows into one before it multiplies them.
        """

    def solve_gram(self, problem: Problem, right: RightSides | None, out: GramFactor | None) -> tuple[Tensor, Tensor]:
        """Sum and factor each Gram matrix, with its ridge: the solutions (b, J, 1 + D), and which (b,) are certified.

        It leaves the factor in the contiguous `out`, if there is one. Certified means full rank, and
        `GRADIENT_ACCURACY` with no refinement. The problem has one target, which only says which rows are absent.
        """

    def residual_products(self, problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
        """A^T W (y - shift - A coef) for A = [1, X - shift]; it and `coef` are (b, K, 1 + D).

        If `compensated`, it is computed in double-double arithmetic, and rounded once.
        """

    def triangle(self, problem: Problem) -> Triangle:
        """The QR factor of the weighted, centred [X y], for any number of rows. It leaves the penalty out."""

    def least_norm(self, small: Elimination) -> tuple[Tensor, Tensor]:
        """The coefficients (b, K, D) of least norm, and the ranks (b,).

        The factor is finite. It must be a triangle if it is square, unless its `max_ranks` is below D.
        """

    def active_set(self, fits: PenalisedFits) -> Minimisers:
        """The exact minimisers under a lasso and bounds. It always ends, and needs no full rank."""

    def sum_scores(self, problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None = None) -> ScoreSums:
        """One pass over any number of rows. Each squared score is divided by (1 - leverage)^power, for 0, 1 or 2.

        Given a contiguous float64 `out` (b, N, K, 1 + D), the scores go there instead, and the meat is 0.
        """

    def held_out_errors(self, problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
        """(b, A, K): for each ridge and target, the weighted sum of the rows' squared residuals.

        With `one_out`, each residual is first divided by 1 - leverage. It takes any number of rows.
        """

    # From a small result back to rows

    def evaluate(
        self, problem: Problem, predictor: Predictor, score: str | None = None,
        intercept: Tensor | None = None, members: Membership | None = None,
    ) -> Tensor:  # fmt: skip
        """The residuals (B, N, K), or the predictions if the problem has no targets. It takes any number of rows.

        score: "mse" or "r2", to get that instead, as (B, K), or (G, K) for groups. A row that is used and not finite
            makes it NaN or infinite, and so does any bad weight.
        intercept: the B K intercepts that the model shows, contiguous. The result then follows any edit; see `edits`.
        members: which fit each row takes, if not that of its problem. The whole batch must be meant.
        """

    def row_gradients(self, problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
        """Fill dX (b, N, D), dy (b, N, K) and dw (b, N, 1), each contiguous float32 or float64, or None.

        Like `moments` it takes any number of rows, and it reads them once.
        """

    def reweight(
        self, loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The targets and weights of the regression that is Newton's step from `scores`, and the last step's size.

        That size (b,) is each problem's largest `Loss.change` since `previous`, or since zeros without one. All other
        tensors are (b, n, 1), contiguous and float64. A row of weight 0 has no say, and one whose curvature is NaN gets
        the weight 0.
        """

    # For the shapes of data

    def fit_windows(self, series: Problem, windows: WindowRule, out: Solution | Triangle) -> bool:
        """Fill the contiguous `out` (B, N) with the fit of each window, by QR. The series have rows and targets.

        A `Triangle` gets the windows' factors instead, with UNSETTLED for the rows of one that is out of range.

        A window's rank is UNSETTLED unless the back end can certify it, and NOT_FINITE if it holds a bad value, even
        if its rows are too few for a fit. The flag promises that neither occurs, and no low rank under real weights.
        """

    def gather(
        self, table: Problem, codes: Tensor, groups: int, chosen: np.ndarray | None
    ) -> Iterator[tuple[Tensor, Problem]]:
        """The `chosen` groups, or all, as the padded batches of `plan_batches`: each one's groups, and their rows.

        `codes` (N,) has each row's group, in [0, groups). A batch is copied only when it is asked for.
        """

    def take(self, tensor: Tensor, axis: int, positions: Tensor) -> Tensor:
        """`index_select` along an axis that counts from 0, at valid positions, without a gradient."""

    def matmul(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        """`left @ right` in float64, for float64 (b, m, n) and (b, n, K) of any dtype. Both may have any strides.

        It is rounded into `out`, if there is one, which is contiguous float32 or float64.
        """

    def project(self, problem: Problem, projector: Projector) -> Solution:
        """Apply solved designs to any number of targets. One that is not finite is UNSETTLED."""

    def pocket_steps(self, examples: Examples, max_steps: int, rate: float) -> tuple[Tensor, Tensor]:
        """The best plane (b, size) that the pocket algorithm meets, from [1, 0, ..., 0] on, and its errors (b,)."""

    # Optional: several of the above in one kernel

    def fused_fit(self, problem: Problem, method: Method) -> tuple[Solution, bool] | None:
        """A whole rung of the ladder in one kernel, or None if there is none for this shape.

        The flag says that all of the solution is known to be settled.
        """

    def fused_groups(self, table: Problem, codes: Tensor, groups: int, out: Triangle | None = None) -> Solution | None:
        """What `fused_fit` would make of those batches by Cholesky, without them. None if there is no kernel.

        For a table without a ridge, the contiguous `out` gets each group's triangle, with a square factor. Its pair
        weight and log weight are left alone. A residual of NaN says that the group's triangle is not accurate.
        """

    def fused_triangle(self, problem: Problem, accuracy: float) -> tuple[Triangle, Tensor] | None:
        """The triangles by Cholesky, and which (b,) solve to that `accuracy`. None if there is no kernel."""
