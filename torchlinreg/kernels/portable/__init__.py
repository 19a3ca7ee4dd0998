"""The portable back end: plain torch, on any device that has float64.

It is also the reference for the kernels. It multiplies in float64 only, which neither autocast nor
a TF32 setting touches. It has none of the optional kernels.
"""

from .elimination import least_norm
from .gradients import row_gradients
from .passes import centred_rows, project, triangle, weighted_mean
from .products import moments, residual_products
from .shapes import held_out_errors, multiply_targets, pad_groups, sort_rows

__all__ = [
    "centred_rows", "held_out_errors", "least_norm", "moments", "multiply_targets", "pad_groups", "project",
    "residual_products", "row_gradients", "sort_rows", "triangle", "weighted_mean",
]  # fmt: skip
