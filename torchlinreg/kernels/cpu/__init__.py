"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from .backend import fused_cholesky, fused_dual, least_norm, moments, project, residual_products, triangle
from .derivatives import fused_evaluate, fused_inverse, row_gradients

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
