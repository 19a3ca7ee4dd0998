"""The fits of many ridges to many targets, as one decomposition of the design gives them."""

from typing import NamedTuple

from torch import Tensor

# Below this, 1 - leverage has lost too many digits for the leave-one-out formula.
MIN_COMPLEMENT = 1e-5


class RidgePath(NamedTuple):
    """With ridge a, the slopes of target k are `(filters[a] * cross[k]) @ basis`. All fits pass through the mean.

    The mean is `shift + drift`, which is not rounded. With G the centred, weighted Gram matrix, the inverse
    of G + ridge is `basis^T diag(filters[a]) basis`. All fields are float64.
    """

    shift: Tensor  # (b, D + K)
    drift: Tensor  # (b, D + K)
    basis: Tensor  # (b, r, D), usually with an eigenvector of G in each line
    filters: Tensor  # (b, A, r), then 1 / (eigenvalue + ridge)
    cross: Tensor  # (b, K, r), the weighted products of the centred y and X, in that basis

    def split(self, count: int) -> list["RidgePath"]:
        """In runs of `count` problems."""
        return [RidgePath(*fields) for fields in zip(*(field.split(count) for field in self), strict=True)]


class LeaveOneOut(NamedTuple):
    """What the leverages of a path's own training rows need besides the path.

    For a row x of weight w and ridge a: `h = w * (of_intercept + filters[a] @ (basis @ (x - mean))²)`.
    In 1 - h the intercept's share is subtracted first, so that a share of exactly 1 costs no digits.
    """

    of_intercept: Tensor  # (b, 1): 1 / sum(w), or 0 without an intercept
    min_complement: Tensor  # (b, A): a row with 1 - h below this makes the ridge's errors NaN
