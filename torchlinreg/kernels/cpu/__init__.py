"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from ...transforms import never_compiled
from .launch.dense import moments, residual_products
from .launch.derivatives import fused_gradients, fused_inverse, row_gradients
from .launch.evaluation import fused_evaluate, plan_evaluation
from .launch.normal_equations import fused_cholesky, fused_dual, plan_fit
from .launch.orthogonal import fused_orthogonal, least_norm, triangle
from .launch.projection import project
from .launch.shapes import counting_sort, fused_windows, held_out_errors, multiply_targets
from .launch.statistics import fused_logistic, fused_summary, plan_loss, pocket_steps

__all__ = [
    "fused_cholesky",
    "fused_dual",
    "fused_evaluate",
    "fused_gradients",
    "fused_inverse",
    "fused_orthogonal",
    "least_norm",
    "moments",
    "plan_evaluation",
    "plan_fit",
    "project",
    "residual_products",
    "row_gradients",
    "triangle",
]
__all__ += ["counting_sort", "fused_windows", "held_out_errors", "multiply_targets"]
__all__ += ["fused_logistic", "fused_summary", "plan_loss", "pocket_steps"]
globals().update({name: never_compiled(globals()[name]) for name in __all__})
