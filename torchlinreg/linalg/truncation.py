"""The singular directions that `rcond` keeps, with their derivatives.

The SVD's own derivative is not finite at equal singular values. But a truncated solution depends only on the space
that the kept vectors span, and that turns smoothly as long as they differ from those that are cut.
"""

import torch
from torch import Tensor

from ..runtime.transforms import is_traced, needs_derivative
from . import spectrum

# The derivatives of a truncated solution are right up to this order. Each takes one step in `_turned`.
ORDERS = 4
# A fit's own rank rule cuts no singular value above this share of the largest.
RESOLVED = 1e-11


def kept_directions(A: Tensor, rcond: float, multiplicity: int) -> tuple[Tensor | None, Tensor]:
    """For a tall A: a basis (*, D, D) of its kept right singular vectors, filled up with zeros, and their number (*).

    Where a fit of A itself would do, the basis is the identity, or None if that holds for the whole batch.
    """
    found = spectrum.decomposed_where_cut(A, max(rcond, RESOLVED))
    if found is None:
        return None, A.new_full(A.shape[:-2], A.shape[-1], dtype=torch.int64)
    values, vectors = found
    largest = values[..., :1].where(values[..., :1] > 0, 1.0)
    shares = values[..., ::multiplicity].repeat_interleave(multiplicity, -1) / largest
    kept = shares > rcond
    turned = torch.diag_embed(kept.double())
    if needs_derivative(A) or is_traced():
        turned = _turned(turned, _finite(A) @ (vectors / largest[..., None]), _finite(shares), kept)
    # Over their singular values, the directions are equally easy to solve for.
    basis = vectors @ turned / shares.where(kept, 1.0)[..., None, :]
    identity = torch.eye(A.shape[-1], dtype=torch.float64, device=A.device)
    return identity.where((shares > max(rcond, RESOLVED)).all(-1)[..., None, None], basis), kept.sum(-1)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in float64. What is not finite spoils the values that it enters, but no gradient."""
    if not (needs_derivative(left) or needs_derivative(right) or is_traced()):
        return left.double() @ right.double()
    plain = left.detach().double() @ right.detach().double()
    return (_finite(left) @ _finite(right)).where(plain.isfinite(), plain)


def _finite(values: Tensor) -> Tensor:
    return values.double().where(values.isfinite(), 0.0)


def _turned(basis: Tensor, rotated: Tensor, shares: Tensor, kept: Tensor) -> Tensor:
    """The same `basis` as a function of the data: it stays an invariant subspace of the Gram matrix.

    `rotated` is A in the coordinates of its singular vectors. Each step is Newton's, with the Jacobian of the given
    data, where the Gram matrix is diagonal. It changes no value, and makes one more order of derivatives right.
    """
    squares, moving = shares.square(), rotated.mT @ rotated
    gram = torch.diag_embed(squares) + (moving - moving.detach())
    crosses = ~kept[..., :, None] & kept[..., None, :]
    gaps = (squares[..., None, :] - squares[..., :, None]).where(crosses, torch.inf)
    for _ in range(ORDERS):
        image = gram @ basis
        basis = basis + (image - basis @ image) / gaps
    return basis
