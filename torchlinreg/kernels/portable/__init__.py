"""The portable back end: plain torch, on any device that has float64.

It is also the reference for the kernels. It multiplies in float64 only, which neither autocast nor
a TF32 setting touches.
"""

from .active_set import active_set
from .elimination import least_norm
from .evaluation import evaluate
from .gradients import row_gradients
from .groups import gather, take
from .held_out import held_out_errors
from .inverse import solve_gram
from .multiplication import matmul
from .pocket import pocket_steps
from .products import moments, residual_products
from .projection import project
from .qr import centred_rows, triangle, weighted_mean
from .reweighting import reweight
from .rough_gram import rough_gram
from .sandwich import sum_scores
from .windows import fit_windows

__all__ = [
    "active_set", "centred_rows", "evaluate", "fit_windows", "fused_fit", "fused_groups", "fused_triangle", "gather",
    "held_out_errors", "least_norm", "matmul", "moments", "pocket_steps", "project", "residual_products", "reweight",
    "rough_gram", "row_gradients", "solve_gram", "sum_scores", "take", "triangle", "weighted_mean",
]  # fmt: skip


def fused_fit(*arguments: object) -> None:
    """There is no such kernel: the solvers use the other primitives."""


fused_groups = fused_triangle = fused_fit
