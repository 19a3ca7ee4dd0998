"""The steps before and after `sums` that make it serve `Backend.moments` and `Backend.residual_products`."""

from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .record import COMPENSATING, Dense


@stage
def write_moments(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Each problem's part of `out_moments` gets the products, the shift, the count of rows and the targets' squares."""
    features, columns, sums = dense.features, dense.features + dense.targets, state + dense.sums
    terms, x_totals, y_totals = features + 1, doubles(sums + dense.x_totals), doubles(sums + dense.y_totals)
    out = doubles(dense.out_moments) + problem * ((1 + columns) * (terms + 1) + dense.targets)
    rest, totals = out + (1 + columns) * terms, x_totals + 2 * dense.x_width * LANES
    for j in range(terms):
        out[j] = 0.0 if j else totals[0]
    for c in range(columns):
        k, line = c - features, out + (1 + c) * terms
        products = doubles(sums + (c * dense.gram_step if k < 0 else dense.y_lines + k * dense.gram_step))
        line[0] = x_totals[c] if k < 0 else y_totals[k]
        for j in range(features):
            line[1 + j] = products[j] if j <= c else 0.0
        rest[c] = doubles(state + dense.shift)[c if k < 0 else dense.y_at + k]
        if k >= 0:
            rest[columns + 1 + k] = y_totals[dense.y_width * LANES + k]
    rest[columns] = totals[1]


@stage
def read_fit(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Take the shift and the fit, and ask for the pass of a refinement."""
    features, targets = dense.features, dense.targets
    shift, origin = doubles(dense.in_shift) + problem * (features + targets), doubles(state + dense.origin)
    clear(state + dense.origin, dense.x_width + dense.y_width)
    clear(state + dense.coef, targets * dense.coef_step)
    for c in range(features + targets):
        origin[c if c < features else dense.y_at + c - features] = shift[c]
    for k in range(targets):
        fit = doubles(dense.in_fit) + (problem * targets + k) * (1 + features)
        doubles(state + dense.offsets)[k] = fit[0]
        for j in range(features):
            doubles(state + (dense.coef + k * dense.coef_step))[j] = fit[1 + j]
    integers(state)[1], integers(state)[COMPENSATING] = 1, dense.job.compensated


@stage
def write_products(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    sums = state + dense.sums
    for k in range(dense.targets):
        out = doubles(dense.out_products) + (problem * dense.targets + k) * (1 + dense.features)
        out[0] = doubles(sums + dense.y_totals)[k]
        for j in range(dense.features):
            out[1 + j] = doubles(sums + (dense.y_lines + k * dense.gram_step))[j]
