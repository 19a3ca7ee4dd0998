"""The rank and the least-norm answer of small problems, a whole batch in step.

A triangle that clearly has full rank is solved as it is. The others take these steps:

1. Divide each column by the scale of its rounding. Pick basis columns by pivoted Gram-Schmidt, and
   express the others in them as that goes. A column is dependent as soon as the rank rule holds
   for it and its coefficients, so no unrelated column has a say. The table T of those coefficients
   describes the null space.
2. Solve on the basis alone.
3. Spread that answer b over all columns: the x of least norm with x_basis + T^T x_free = b. In the
   caller's units noise in T is amplified by the ratio of the columns' scales, so entries within
   their own error are zeroed, and the basis is exchanged until T is small in those units.
4. Check that the fitted values have not moved. If they have, try again with T as it was computed,
   then in scaled units, and failing that keep b.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import DOUBLE_CUTOFF, EXCHANGE_ABOVE, RANK_MARGIN, TIE
from ...problem.triangle import triangulate
from ...runtime import threads
from ...runtime.devices import is_gpu


class Basis(NamedTuple):
    """Slot i of a problem holds its i-th basis column; slots past its rank are unused."""

    columns: Tensor  # (b, slots); D for an unused slot
    table: Tensor  # (b, D, slots); zero in the lines of basis columns
    clean: Tensor  # the same without the entries that are noise


def least_norm(small: Elimination, solver: str = "auto") -> tuple[Tensor, Tensor]:
    """`solver` is that of `fit`, and says how a triangle of full rank is solved."""
    (count, rows, columns), features, factor = small.factor.shape, small.floors.shape[1], small.factor
    if rows < features:
        return _eliminate(small)
    coef, rank = factor.new_empty(count, columns - features, features), torch.full_like(small.max_ranks, features)
    # Most low-rank problems show it on the diagonal; the others are told by the inverse.
    lost = small.floors.maximum(factor[..., :features].abs().amax(1)) * small.cutoffs[:, None]
    clear = (factor.diagonal(0, 1, 2).abs() > lost).all(1) & (small.max_ranks >= features)
    if clear.any():
        clear[clear.clone()] = _is_full_rank(_some(small, clear))
    if not clear.all():
        coef[~clear], rank[~clear] = _eliminate(_some(small, ~clear))
    full = rank == features
    if full.any():
        coef[full] = _solve_full_rank(_some(small, full).factor, solver)
    return coef, rank


def _some(small: Elimination, chosen: Tensor) -> Elimination:
    return small if chosen.all() else Elimination(*(part[chosen] for part in small))


def _is_full_rank(small: Elimination) -> Tensor:
    """A sufficient test: the rank rule compares the 1-norms of inv(R)'s columns with 1 / cutoff."""
    features = small.floors.shape[1]
    R = small.factor[..., :features]
    identity = torch.eye(features, dtype=R.dtype, device=R.device)
    inverse = torch.linalg.solve_triangular(R / column_norms(R).hypot(small.floors)[:, None], identity, upper=True)
    return inverse.square_().sum(2).sqrt_().sum(1) * small.cutoffs < RANK_MARGIN


def _solve_full_rank(factor: Tensor, solver: str) -> Tensor:
    features = factor.shape[1]
    # Powers of two even out the columns without rounding them.
    largest = factor.abs().amax(1, keepdim=True)
    scales = (largest / (2 * largest.frexp().mantissa)).where(largest > 0, 1.0)
    R, z = (factor / scales).tensor_split([features], 2)
    if solver == "pinv":
        inverse = threads.map_batch(partial(torch.linalg.pinv, rtol=0.0), R)
        x = inverse @ z
        x += inverse @ (z - R @ x)  # an explicit inverse leaves a residual of eps times kappa
    elif solver == "lstsq":
        x = torch.linalg.lstsq(R, z, driver="gels").solution
    else:
        x = torch.linalg.solve_triangular(R, z, upper=True)
    return x.mT * (scales[..., features:].mT / scales[..., :features])


def _eliminate(small: Elimination) -> tuple[Tensor, Tensor]:
    features = small.floors.shape[1]
    norms = column_norms(small.factor)
    scales = torch.cat([norms[:, :features].hypot(small.floors), norms[:, features:]], 1)
    scales = scales.where(scales > 0, 1.0)
    design, targets = (small.factor / scales[:, None]).mT.tensor_split([features], 1)
    spreads = (norms / scales)[:, :features]
    cutoffs = small.cutoffs[:, None]

    basis = _find_basis(design, cutoffs, small.max_ranks)
    on_basis = _solve_on_basis(design, targets, basis.columns)
    basic = _to_columns(on_basis, basis.columns, features)
    allowed = small.slacks[:, None] + 4 * cutoffs * basic.abs().sum(-1)
    coef, unsettled = basic, torch.ones_like(allowed, dtype=torch.bool)
    for table, units, noise in (
        (basis.clean, scales[:, :features], cutoffs),
        (basis.table, scales[:, :features], 0 * cutoffs),
        (basis.table, spreads.reciprocal().where(spreads > 0, 1.0), 0 * cutoffs),
    ):
        x = _spread(table, on_basis, basis.columns, units, noise)
        rounding = cutoffs / 4 * (x.abs() * spreads[:, None]).sum(-1)
        holds = unsettled & (((x - basic) @ design).norm(dim=-1) + rounding <= allowed)
        coef, unsettled = x.where(holds[..., None], coef), unsettled & ~holds
        if not unsettled.any():
            break
    ranks = (basis.columns < features).sum(1)
    return coef * (scales[:, features:, None] / scales[:, None, :features]), ranks


def _find_basis(design: Tensor, cutoffs: Tensor, max_ranks: Tensor) -> Basis:
    """`design` is (b, D, m): a line for each column."""
    count, features, rows = design.shape
    slots = min(rows, features)
    lines = torch.cat([design, design.new_zeros(count, features, slots)], -1)
    residuals, table = lines.split([rows, slots], -1)
    clean, variances = torch.zeros_like(table), design.new_zeros(count, 1, slots)
    columns = torch.full((count, slots), features, device=design.device)
    is_open = torch.ones(count, features, dtype=torch.bool, device=design.device)
    preference = 1 - TIE * torch.arange(features, dtype=torch.float64, device=design.device)
    for slot in range(slots + 1):
        squares, size = vector_norm(residuals, dim=-1).square(), 1 + vector_norm(table[..., :slot], 1, dim=-1)
        full = max_ranks.clamp(max=slots)[:, None] <= slot
        dependent = is_open & ((squares <= (cutoffs * size).square()) | full)
        is_open &= ~dependent
        active = is_open.any(1, keepdim=True)
        some_closed, some_open = torch.stack([dependent.any(), active.any()]).tolist()
        if some_closed:
            noise = (2 * squares.sqrt() + DOUBLE_CUTOFF * size).square()
            clean = table.where(dependent[..., None] & (table.square() > noise[..., None] * variances), clean)
        if not some_open:
            break
        best = (squares * preference).where(is_open, -1.0).argmax(1, keepdim=True)
        columns[:, slot : slot + 1] = best.where(active, features)
        is_open.scatter_(1, best, False)
        pivot = lines.take_along_dim(best[..., None], 1)
        pivot[..., rows + slot] = -1.0
        inverse = squares.gather(1, best).reciprocal().where(active, 0.0)[..., None]
        variances += pivot[..., rows:].square() * inverse
        shares = residuals @ pivot[..., :rows].mT * inverse * is_open[..., None]
        lines.baddbmm_(shares, pivot, alpha=-1)
    in_basis = _to_columns(torch.ones_like(variances), columns, features).mT
    return Basis(columns, table * (1 - in_basis), clean)


def _solve_on_basis(design: Tensor, targets: Tensor, columns: Tensor) -> Tensor:
    """(b, K, slots). Unit columns stand in for unused slots, so that `pinv` has nothing to cut."""
    chosen = torch.nn.functional.pad(design, (0, 0, 0, 1)).take_along_dim(columns[..., None], 1)
    unused = columns == design.shape[1]
    norms = chosen.norm(dim=-1).masked_fill(unused, 1.0)
    matrix = torch.cat([chosen / norms[..., None], torch.diag_embed(unused.double())], -1)
    if is_gpu(matrix.device):  # where pinv loops over matrices with a side of more than 32
        slots = columns.shape[1]
        lines = torch.cat([matrix, torch.nn.functional.pad(targets, (0, slots))], 1)
        R, z = triangulate(lines.mT, slots).tensor_split([slots], 2)
        return torch.linalg.solve_triangular(R, z, upper=True).mT / norms[:, None] * ~unused[:, None]
    inverse = torch.linalg.pinv(matrix, rtol=0.0)[:, : design.shape[2]] / norms[:, None]
    solution = targets @ inverse
    return (solution + (targets - solution @ chosen) @ inverse) * ~unused[:, None]


def _spread(table: Tensor, on_basis: Tensor, columns: Tensor, units: Tensor, noise: Tensor) -> Tensor:
    """Step 3, for the norm of x / units. Returns x, (b, K, D)."""
    features, slots = table.shape[1:]
    basis_units = torch.nn.functional.pad(units, (0, 1), value=1.0).gather(1, columns)[:, None]
    lines, columns = (torch.cat([table * units[..., None], on_basis], 1) / basis_units, columns.clone())
    limits = torch.nn.functional.pad(noise.expand(-1, features), (0, on_basis.shape[1]))[..., None]
    for _ in range(4 * slots):
        largest, place = lines[:, :features].abs().flatten(1).max(1)
        moving = (largest > EXCHANGE_ABOVE).nonzero()[:, 0]
        if not len(moving):
            break
        entering, slot = place[moving] // slots, place[moving] % slots
        each, old = torch.arange(len(moving), device=lines.device), lines[moving]
        pivot, shares = old[each, entering], old[each, :, slot]
        scale = -1 / pivot[each, slot]
        pivot[each, slot], old[each, :, slot] = -1.0, 0.0
        pivot *= scale[:, None]
        new = old + shares[..., None] * pivot[:, None]
        new = new.where(new.abs() > limits[moving] * old.abs(), 0.0)
        new[each, entering] = 0.0
        new[each, columns[moving, slot]] = pivot
        lines[moving], columns[moving, slot] = new, entering

    table, wanted = lines.tensor_split([features], 1)
    identity = torch.eye(slots, dtype=table.dtype, device=table.device)
    factor = torch.linalg.cholesky_ex(identity + table.mT @ table).L
    x_basis, x_free = torch.zeros_like(wanted), wanted.new_zeros(*wanted.shape[:2], features)
    for _ in range(2):  # the second round makes up for the squared condition number
        step = torch.cholesky_solve((wanted - x_basis - x_free @ table).mT, factor).mT
        x_basis, x_free = x_basis + step, x_free + step @ table.mT
    return (x_free + _to_columns(x_basis, columns, features)) * units[:, None]


def _to_columns(by_slot: Tensor, columns: Tensor, features: int) -> Tensor:
    """(b, K, slots) as (b, K, D), with zeros for the columns outside the basis."""
    out = by_slot.new_zeros(*by_slot.shape[:2], features + 1)
    return out.scatter_(2, columns[:, None].expand_as(by_slot), by_slot)[..., :features]
