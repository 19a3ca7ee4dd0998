"""The Triton back end, for CUDA. `backend` allocates, and launches through `guard`.

A program writes to places of its own and reads nothing that its launch writes. So there are no
atomics and no barriers of ours, and the same call gives the same bits.
"""

from .backend import fused_cholesky, fused_evaluate, moments, residual_products, row_gradients

__all__ = ["fused_cholesky", "fused_evaluate", "moments", "residual_products", "row_gradients"]
