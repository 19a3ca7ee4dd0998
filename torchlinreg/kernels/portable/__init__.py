"""The portable back end: plain torch, on any device that has float64.

It is also the reference for the kernels. It multiplies in float64 only, which neither autocast nor
a TF32 setting touches.
"""

from .elimination import least_norm
from .gradients import fused_evaluate, fused_gradients, fused_inverse, plan_evaluation, row_gradients
from .passes import (
    centred_rows,
    fused_cholesky,
    fused_dual,
    fused_orthogonal,
    moments,
    plan_fit,
    project,
    residual_products,
    triangle,
    weighted_mean,
)

__all__ = [
    "centred_rows",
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
    "weighted_mean",
]
