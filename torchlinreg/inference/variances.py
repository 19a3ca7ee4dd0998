"""The standard errors, covariances and joint test of contrasts. All go through the factor, so that nothing cancels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot
from torch.nn.functional import pad

from ..problem import spans, work_space_of
from ..runtime.pages import on_huge_pages
from ..solvers import eigen, triangles
from .contrasts import Restrictions
from .records import Estimates

# However uncertain a contrast is, no more than this share of it may lie in the null space.
MAX_LEAK = 1e-2
# A contrast depends on a row of leverage 1 if the row has this share of its classical variance.
BLIND_SHARE = 1e-12
# So many arrays of the size of the contrasts are alive at once.
COPIES = 6


class Whitened(NamedTuple):
    """M contrasts times the fields of `Estimates` of these names, as (B, K, M, n).

    The first three are divided by the `reach`, which keeps their squares in range.
    """

    root: Tensor
    null: Tensor
    influence: Tensor
    reach: Tensor


def from_origin(of: Estimates, rows: Tensor, low_digits: Tensor | float = 0.0) -> tuple[Tensor | float, Tensor]:
    """Contrasts (..., M, P) as those of `of.params`, and before that what y's origin adds to their values.

    A contrast that is a row of X becomes that row's distance from the origin. `low_digits` is what float64 has rounded
    off large integers.
    """
    if not of.origin.shape[-1]:
        return 0.0, rows
    return of.origin[..., :1] * rows[..., 0], rows - rows[..., :1] * pad(of.origin[..., None, 1:], (1, 0)) + low_digits


def whitened(of: Estimates, rows: Tensor | None = None) -> Whitened:
    """Of contrasts from `from_origin`, or of the parameters themselves."""
    if rows is None and of.origin.shape[-1]:
        rows = from_origin(of, torch.eye(of.params.shape[-1], dtype=torch.float64, device=of.params.device))[1]
    root, null, reach, influence = _distinct(of.root), _distinct(of.null), _distinct(of.reach), of.influence
    if rows is not None:
        root, null, influence, reach = rows @ root, rows @ null, rows @ influence, rows.abs() @ reach
        reach = reach.where(reach > 0, 1.0)
    return Whitened(root / reach, null / reach, influence / reach, reach)


def stderr(of: Estimates, contrasts: Whitened) -> Tensor:
    """(B, K, M). NaN where the data cannot identify a contrast, and where its variance is only rounding."""
    root, null, influence, reach = contrasts
    variance = classical = triangles.sum_along(root.square(), -1)
    if of.meat.shape[-1]:
        variance = triangles.sum_along((root @ of.meat).mul_(root), -1)
        if influence.shape[-1]:
            variance = variance.clamp_(min=0) + vecdot(influence, influence)
        variance = variance.where(variance >= of.floor[..., None] * classical, math.nan)
    if of.blind.shape[-1]:
        variance.masked_fill_(vecdot(root @ of.blind, root) > BLIND_SHARE * classical, math.nan)
    if null.shape[-1]:
        variance = variance.where(vecdot(null, null) <= classical.clamp(max=MAX_LEAK**2), math.nan)
    return variance.sqrt() * reach[..., 0] * of.scale[..., None]


def of_parameters(of: Estimates, function: Callable[[Estimates, Whitened], Tensor]) -> Tensor:
    """`stderr` or `covariance` of the parameters themselves, for as many fits at a time as fit into the work space."""
    axis = max(range(of.scale.ndim - 1), key=of.scale.shape.__getitem__, default=None)
    size, space = COPIES * max(_distinct(of.root).numel(), of.meat.numel()), work_space_of(of.root.device)
    if axis is None or size <= space:
        return function(of, whitened(of))
    out, length = None, of.scale.shape[axis]
    for run in spans(length, size // length, space):
        some = Estimates(*(part.narrow(axis, run.start, run.stop - run.start) for part in of))
        found = function(some, whitened(some))
        out = on_huge_pages(found.new_empty(*of.scale.shape, *found.shape[of.scale.ndim :])) if out is None else out
        out[(slice(None),) * axis + (run,)] = found
    assert out is not None
    return out


def covariance(of: Estimates, contrasts: Whitened) -> Tensor:
    """(B, K, M, M)."""
    root, _, influence, _ = contrasts
    products = (root @ of.meat if of.meat.shape[-1] else root) @ root.mT + influence @ influence.mT
    units = stderr(of, contrasts) / products.diagonal(0, -2, -1).sqrt()
    products = products * units[..., None] * units[..., None, :]
    return products.triu() + products.triu(1).mT


def joint_test(of: Estimates, restrictions: Restrictions) -> Tensor:
    """(B, K): the Wald statistic of M restrictions."""
    rows, values, low_digits, low_values, pivots = (part.to(of.params.device) for part in restrictions)
    start, rows = from_origin(of, rows, low_digits)
    values = (values - start) + low_values
    if of.origin.shape[-1] and len(pivots):
        # The origin has made the first row nearly a combination of the others. Taking that out cancels no digits.
        share = pad(rows[..., :1, pivots], (1, 0, 0, len(pivots)))
        rows, values = rows - share @ rows, values - (share @ values[..., None])[..., 0]
    contrasts, count = whitened(of, rows), rows.shape[-2]
    effects = ((rows @ of.params[..., None]) - values[..., None]) / contrasts.reach

    # With the QR factor of the contrasts, go over to orthonormal ones that say the same.
    root = contrasts.root
    lower = triangles.triangulate(root.mT.reshape(-1, root.shape[-1], count), count).mT.view(*root.shape[:-1], count)
    effects, meat, influence = solve_triangular(lower, effects, upper=False)[..., 0], of.meat, contrasts.influence
    if meat.shape[-1]:
        root, influence = (solve_triangular(lower, part, upper=False) for part in (root, influence))
        meat = root @ meat @ root.mT
    return wald(of, effects, meat, influence, count).masked_fill(stderr(of, contrasts).isnan().any(-1), math.nan)


def wald(of: Estimates, effects: Tensor, meat: Tensor, influence: Tensor, df: Tensor | int) -> Tensor:
    """(B, K): the statistic of the test that orthonormal `effects` are zero, or NaN if their covariance is singular."""
    effects = effects / of.scale[..., None]
    if not of.meat.shape[-1]:
        return vecdot(effects, effects)
    if influence.shape[-1]:  # squaring it would lose the meat
        values, vectors = eigen.eigh(meat.nan_to_num(0.0, 0.0, 0.0).flatten(0, -3))
        roots = torch.cat([influence, (vectors * values.clamp(min=0).sqrt()[:, None]).view_as(meat)], -1)
        lower, regular = torch.linalg.qr(roots.mT, mode="r").R.mT, meat.isfinite().flatten(-2).all(-1)
    else:
        lower, failed = torch.linalg.cholesky_ex(meat)
        regular = failed == 0
    identity = torch.eye(effects.shape[-1], dtype=torch.float64, device=effects.device)
    inverse = solve_triangular(lower, identity, upper=False)
    regular &= inverse.square().sum((-2, -1)) * of.floor < 1
    regular &= (of.df_tests >= df) | (of.df_tests == of.df_resid)  # G clusters span G - 1 directions
    half = (inverse @ effects[..., None])[..., 0]
    return vecdot(half, half).where(regular, math.nan)


def _distinct(matrices: Tensor) -> Tensor:
    """With size 1 along the batch dimensions that only repeat them."""
    return matrices[tuple(slice(None if step else 1) for step in matrices.stride()[:-2])]
