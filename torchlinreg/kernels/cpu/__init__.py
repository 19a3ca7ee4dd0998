"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from ...transforms import never_compiled
from .launch.batch import fused_cholesky
from .launch.derivatives import fused_inverse, row_gradients
from .launch.evaluation import fused_evaluate, plan_evaluation
from .launch.orthogonal import least_norm, triangle
from .launch.projection import project
from .launch.shapes import counting_sort, fused_windows, held_out_errors, multiply_targets, packed_sums
from .launch.tall import moments, residual_products
from .launch.wide import fused_dual

__all__ = [
    "fused_cholesky",
    "fused_dual",
    "fused_evaluate",
    "fused_inverse",
    "least_norm",
    "moments",
    "plan_evaluation",
    "project",
    "residual_products",
    "row_gradients",
    "triangle",
]
__all__ += ["counting_sort", "fused_windows", "held_out_errors", "multiply_targets", "packed_sums"]
globals().update({name: never_compiled(globals()[name]) for name in __all__})
