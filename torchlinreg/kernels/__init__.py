"""The back ends. Each is a module with some functions of `Backend`; the solvers use no others."""

import importlib.util
import os
from collections.abc import Sequence
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor

from .. import devices
from ..membership import Padded, Pairing, Sorted
from ..plans import Plan
from ..problem import Problem
from ..solution import Fitted, Planes, Solution
from ..summaries import Adjoint, Elimination, Moments, Projector, Triangle
from ..transforms import never_compiled
from . import portable
from .fallback import CUDA_SWITCH, describe_error, warn_of_portable_route

# Older cards have no float64 matrix instructions, and the kernels are not compiled for them.
MIN_CAPABILITY = (8, 0)


class Backend(Protocol):
    """Non-finite data and bad weights give NaN, in their own problem or target only.

    Those that may return None are optional kernels, whose callers have a route in plain torch. But for
    those and `project`, a call gets as much as fits into the work space.
    """

    def fused_cholesky(self, problem: Problem) -> tuple[Solution, bool] | None:
        """All of `solvers.cholesky` in one go, or None if there is no kernel for this shape."""

    def fused_dual(self, problem: Problem) -> tuple[Solution, bool] | None:
        """The same for `solvers.dual`."""

    def plan_fit(self, problem: Problem, many_targets: bool) -> Plan | None:
        """The one of these two that suits, as a function of (X, y, weights), for `plans`.

        Unless `many_targets`, its `coef` and `intercept` lack the axis K.
        """

    def fused_orthogonal(self, problem: Problem) -> tuple[Solution, bool] | None:
        """The same for `solvers.orthogonal` under "auto"."""

    def moments(self, problem: Problem) -> Moments:
        """One pass over the rows."""

    def residual_products(self, problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
        """A^T W (y - shift - A coef) for A = [1, X - shift]; it and `coef` are (b, K, 1 + D)."""

    def triangle(self, problem: Problem) -> Triangle:
        """The QR factor, of any number of rows."""

    def least_norm(self, small: Elimination) -> tuple[Tensor, Tensor]:
        """The coefficients (b, K, D) of least norm, and the ranks (b,)."""

    def project(self, problem: Problem, projector: Projector) -> tuple[Solution, bool]:
        """Apply solved designs to their targets. The flag promises that all are settled."""

    def fused_gradients(self, problem: Problem, fitted: Fitted, needs: Sequence[bool]) -> list[Tensor | None] | None:
        """All of `derivatives.rule` in one go: each problem's own dX, dy, dw and dridge, where needed.

        None if there is no kernel for this shape, or if Cholesky is not accurate enough for some problem.
        """

    def fused_inverse(self, problem: Problem, centre: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
        """All of `derivatives.inverse.by_cholesky` in one go, or None if there is no kernel for this shape."""

    def row_gradients(self, problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
        """Fill dX (b, N, D), dy (b, N, K) and dw (b, N, 1), each contiguous float32 or float64, or None.

        Like `moments` it takes any number of rows, and it reads them once.
        """

    def fused_evaluate(self, problem: Problem, planes: Planes, kind: str) -> tuple[Tensor, bool] | None:
        """The "predictions" or "residuals" (B, N, K), or the "mse" or "r2" (B, K); None if there is no kernel.

        The flag promises that all scores are finite. It takes any number of rows.
        """

    def plan_evaluation(self, problem: Problem, planes: Planes, kind: str, many_targets: bool) -> Plan | None:
        """The same as a function of (X, y, weights, *planes, intercept), for `plans`. It has K only if `many_targets`.

        Given an intercept, it returns `edits.EDITED` if the planes disagree with it.
        """

    def sort_rows(self, codes: Tensor, groups: int) -> Sorted:
        """A stable sort of `codes` (N,), which lie in [0, groups)."""

    def pad_groups(self, table: Problem, rows: Sorted, members: Tensor, length: int, masked: bool) -> Padded:
        """These groups as a batch, in which padding has weight 0. Unless `masked`, all have `length` rows."""

    def plan_pairs(self, problem: Problem, planes: Planes, pairing: Pairing, kind: str) -> Plan | None:
        """`plan_evaluation` with a fit for each row. It also takes `counts`, and any labels and table.

        It returns None for an unknown label, and for a score of data that is not finite.
        """

    def fused_windows(self, series: Problem, window: int, min_rows: int, out: Solution) -> bool | None:
        """Fill `out` as `solvers.windows` does. Returns whether all is settled, or None if there is no kernel."""

    def plan_pooling(self, chunk: Problem, max_cancelled: float) -> Plan | None:
        """`solvers.pooling.add`, as a function of (X, y, weights, pool[, the pair weights])."""

    def factor_pools(self, pool: Tensor, features: int, noise: float) -> Tensor | None:
        """`solvers.pooling.to_triangle`, packed, if Cholesky succeeds."""

    def add_rows(self, chunk: Problem, states: Tensor | None, propagate: bool) -> Tensor | None:
        """The states of `solvers.triangles.of_states` with the chunk's rows added, one by one.

        None if another way is quicker, a square is out of range, or a value is not finite and must not `propagate`.
        """

    def fused_triangles(self, stack: Problem) -> Solution | None:
        """Merge and solve the triangles of `solvers.triangles.pack`, which are the rows of `stack.X`."""

    def fused_validation(
        self, problem: Problem, ridges: Tensor, edges: Sequence[int] | None, accuracy: float
    ) -> tuple[Tensor, bool] | None:
        """The mean held-out errors (b, A, K) of the folds between `edges`, or of leave-one-out.

        They are NaN where `accuracy` is not certified, and the flag promises that they nowhere are.
        """

    def multiply_targets(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` for float64 (b, m, n) and (b, n, K)."""

    def held_out_errors(
        self, scores: Tensor, y: Tensor, coef: Tensor, filters: Tensor, gains: Tensor, slack: float
    ) -> Tensor:
        """(b, A, K): for each of A ridges, the sum over the rows of `(gains * (y - (scores * filters) @ coef))²`.

        scores: (b, n, r).  y: (b, n, K).  coef: (b, r, K).  filters: (b, A, r).  gains: (b, A, n).
        A back end may change each filter by the share `slack`, if that saves work.
        """

    def fused_summary(
        self, problem: Problem, cov: str, codes: Tensor | None, span: int
    ) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
        """The fit, its statistics, and a promise that no problem is left with a NaN intercept and no statistics.

        `span` is the number of clusters or of lags. The statistics are `params` and their standard errors
        (2, B, K, P); `scale` to `df_tests` of `inference.summary.Estimates` (7, B, K); and its `filling` and `root`.
        """

    def fused_logistic(self, problem: Problem) -> tuple[Solution, int | None] | None:
        """Logistic fits of one target, and the negative label if all are settled. The others are a start, or NaN."""

    def plan_loss(
        self, problem: Problem, planes: Planes, many_targets: bool, entropy: bool, signed: bool
    ) -> Plan | None:
        """`plan_evaluation` for a classifier's error or cross-entropy. It is NaN for other labels than the model's."""

    def pocket_steps(
        self, lines: Tensor, max_steps: int, rate: float, min_margin: float
    ) -> tuple[Tensor, Tensor] | None:
        """The loop of `classification.perceptron`, for lines (b, size + 2, N) that end with weights and turns."""


def backend_for(problem: Problem) -> Backend:
    if problem.X.is_cpu and problem.device.type == "cpu":
        return load("cpu")
    if problem.on_gpu and problem.X.device == problem.device:
        return load(_name_for_gpu(os.environ.get(CUDA_SWITCH) or "triton", problem.device))
    return load("portable")


@cache
def _name_for_gpu(choice: str, device: torch.device) -> str:
    if choice not in ("portable", "triton"):
        raise ValueError(f"the environment variable {CUDA_SWITCH} must be 'portable' or 'triton', got {choice!r}")
    if choice == "portable" or devices.capability(device) < MIN_CAPABILITY or not importlib.util.find_spec("triton"):
        return "portable"
    try:
        load("cuda")
    except Exception as error:
        warn_of_portable_route(f"the Triton kernels cannot be imported ({describe_error(error)})")
        return "portable"
    return "cuda"


@never_compiled
@cache
def load(name: str) -> Backend:
    """Import a back end on first use: Numba takes longer to load than all the rest.

    What it lacks is the portable back end's, or else returns None.
    """
    module = importlib.import_module(f"{__name__}.{name}")
    for primitive in vars(Backend):
        if not primitive.startswith("_"):
            vars(module).setdefault(primitive, getattr(portable, primitive, _no_kernel))
    return cast(Backend, module)


def _no_kernel(*arguments: object) -> None:
    return None
