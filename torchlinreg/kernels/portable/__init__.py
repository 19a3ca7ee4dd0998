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
from .shapes import (
    fused_triangles,
    fused_validation,
    fused_windows,
    held_out_errors,
    multiply_targets,
    pad_groups,
    plan_pairs,
    plan_pooling,
    sort_rows,
)

__all__ = [
    "centred_rows",
    "fused_cholesky",
    "fused_dual",
    "fused_evaluate",
    "fused_gradients",
    "fused_inverse",
    "fused_orthogonal",
    "fused_triangles",
    "fused_validation",
    "fused_windows",
    "held_out_errors",
    "least_norm",
    "moments",
    "multiply_targets",
    "pad_groups",
    "plan_evaluation",
    "plan_fit",
    "plan_pairs",
    "plan_pooling",
    "project",
    "residual_products",
    "row_gradients",
    "sort_rows",
    "triangle",
    "weighted_mean",
]
