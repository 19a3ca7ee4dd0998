"""The Triton back end, for CUDA. `backend` and `fitting` allocate, and launch through `guard`.

A program writes to places of its own, and reads nothing that another program of its launch writes.
So there are no atomics, and the same call gives the same bits.
"""

from .backend import fused_fit, moments, residual_products

__all__ = ["fused_fit", "moments", "residual_products"]
