"""The product of two batches of matrices."""

from torch import Tensor


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
