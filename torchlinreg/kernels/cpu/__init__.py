"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from ...transforms import never_compiled
from .backend import fused_cholesky, fused_dual, least_norm, moments, project, residual_products, triangle
from .derivatives import fused_evaluate, fused_inverse, row_gradients
from .shapes import counting_sort, fused_windows, held_out_errors, multiply_targets, packed_sums

__all__ = [
    "fused_cholesky",
    "fused_dual",
    "fused_evaluate",
    "fused_inverse",
    "least_norm",
    "moments",
    "project",
    "residual_products",
    "row_gradients",
    "triangle",
]
__all__ += ["counting_sort", "fused_windows", "held_out_errors", "multiply_targets", "packed_sums"]
globals().update({name: never_compiled(globals()[name]) for name in __all__})
