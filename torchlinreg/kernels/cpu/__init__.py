"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from .backend import fused_cholesky, fused_dual, least_norm, moments, project, residual_products, triangle

__all__ = ["fused_cholesky", "fused_dual", "least_norm", "moments", "project", "residual_products", "triangle"]
