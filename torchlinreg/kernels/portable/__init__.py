"""The portable back end: plain torch, on any device that has float64.

It is also the reference for the kernels. It multiplies in float64 only, which neither autocast nor
a TF32 setting touches. It has none of the optional kernels.
"""

from .elimination import least_norm
from .gradients import row_gradients
from .products import moments, residual_products
from .qr import centred_rows, triangle, weighted_mean

__all__ = [
    "centred_rows", "least_norm", "moments",  "residual_products", "row_gradients", "triangle",
    "weighted_mean",
]  # fmt: skip
