"""The product of two batches of matrices."""

from torch import Tensor


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    product = left @ right.double()
    return product if out is None else out.copy_(product)
