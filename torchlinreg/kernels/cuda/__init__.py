"""The Triton back end, for CUDA. The kernels are in `device`. The other modules allocate, and launch through `guard`.

A program writes to places of its own, and reads nothing that another program of its launch writes.
So there are no atomics, and the same call gives the same bits.
"""

from .backend import fused_fit, moments, residual_products
from .elimination import least_norm
from .evaluation import evaluate
from .gradients import row_gradients
from .groups import fused_groups
from .held_out import held_out_errors
from .inverse import solve_gram
from .qr import triangle
from .reweighting import reweight
from .rough_gram import rough_gram
from .sandwich import sum_scores
from .windows import fit_windows

__all__ = [
    "evaluate", "fit_windows", "fused_fit", "fused_groups", "held_out_errors", "least_norm", "moments",
    "residual_products", "reweight", "rough_gram", "row_gradients", "solve_gram", "sum_scores", "triangle",
]  # fmt: skip
