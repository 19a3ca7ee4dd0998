"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from .backend import fused_cholesky, least_norm, moments, project, residual_products, triangle

__all__ = ["fused_cholesky", "least_norm", "moments", "project", "residual_products", "triangle"]
