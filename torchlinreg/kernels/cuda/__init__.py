"""The Triton back end, for CUDA. Only `backend` allocates and launches.

A program writes to places of its own and reads nothing that its launch writes. So there are no
atomics and no barriers of ours, and the same call gives the same bits.
"""

from ..portable import (
    fused_dual,
    fused_gradients,
    fused_inverse,
    fused_orthogonal,
    fused_triangles,
    fused_validation,
    fused_windows,
    held_out_errors,
    least_norm,
    multiply_targets,
    pad_groups,
    plan_evaluation,
    plan_fit,
    plan_pairs,
    plan_pooling,
    project,
    sort_rows,
    triangle,
)
from .backend import fused_cholesky, fused_evaluate, moments, residual_products, row_gradients

__all__ = [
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
]  # fmt: skip
