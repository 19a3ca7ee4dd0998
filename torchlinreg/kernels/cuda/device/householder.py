"""Householder QR. A program keeps one triangle [R z] in its registers, and folds tiles of T rows of [X y] into it.

A stored triangle is D + 3 lines of D + K numbers and four totals, as `problem.triangle.unpack` reads them.
"""

import triton
import triton.language as tl

from .loads import has_nan, load_tile, load_weights, locate, rows_before, widen

# Columns are divided by their largest number, so that their squares stay in range, but by no less than this.
TINY = tl.constexpr(1e-300)


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets"])
def factor_rows(
    x, y, w, ridges, lines, totals, rows, run, segments, pieces, targets,
    H: tl.constexpr, P: tl.constexpr, T: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
):  # fmt: skip
    """The triangle (H, P) of `run` rows of a problem of `pieces * V` features. The first run starts with the ridge."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)[None, :]
    problem, segment = program // segments, program % segments
    X, Y, in_y = locate(x, problem, V), locate(y, problem, 1), (c >= features) & (c < features + targets)
    factor, residual, mean = _of_no_rows(H, P)
    if ridges is not None:
        root = tl.where(segment == 0, tl.sqrt(tl.load(ridges + problem)), 0.0)
        factor = tl.where((tl.arange(0, H)[:, None] == c) & (c < features), root, 0.0)

    used, logs = tl.full((), 0, tl.int32), tl.full((), 0, tl.float64)
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        row, inside = start + tl.arange(0, T), rows_before(stop, start, T)
        design, weight = load_tile(X, start, inside, features, P), load_weights(w, problem, row, inside)
        tile = design + widen(tl.load(Y[0] + row[:, None] * Y[1] + (c - features) * Y[2], inside[:, None] & in_y, 0))
        if OMIT:  # see `loads.load_rows`
            weight *= tl.where(has_nan(tile if OMIT == 2 else design), 0.0, 1.0)
        used += tl.sum((weight != 0).to(tl.int32))
        tile, mean = _centre(mean, tl.where(weight[:, None] != 0, tile, 0.0), 0.0, weight, 0.0, INTERCEPT)
        if w is not None:
            tile *= tl.sqrt(weight)[:, None]
            logs += tl.sum(tl.log(tl.where(weight != 0, weight, 1.0)))
        else:
            tile *= weight[:, None]
        factor, residual = _fold(factor, residual, tile, features)
    _store(lines, totals, program, factor, residual, mean, used, logs, features, features + targets)


@triton.jit(do_not_specialize=["parts", "fan", "groups", "features", "columns"])
def merge_factors(
    part_lines, part_totals, lines, totals, parts, fan, groups, features, columns,
    H: tl.constexpr, P: tl.constexpr, T: tl.constexpr, INTERCEPT: tl.constexpr,
):  # fmt: skip
    """Merge `fan` of a problem's stored triangles, which are at most T."""
    program, n, c = tl.program_id(0).to(tl.int64), tl.arange(0, T), tl.arange(0, P)[None, :]
    first, size = program // groups * parts + program % groups * fan, (features + 3) * columns
    count = tl.minimum(parts - program % groups * fan, fan).to(tl.int32)
    factor, residual, mean = _of_no_rows(H, P)
    for start in range(0, count * features, T):
        part, line = (start + n) // features, 1 + (start + n) % features
        pointers = part_lines + ((first + part) * size + line * columns)[:, None] + c
        tile = tl.load(pointers, (part < count)[:, None] & (c < columns), 0.0)
        factor, residual = _fold(factor, residual, tile, features)

    # Each part's mean is one more row, with the weight of that part.
    pointers, inside = part_lines + (first + n)[:, None] * size + c, (n < count)[:, None] & (c < columns)
    origins, drifts = tl.load(pointers, inside, 0.0), tl.load(pointers + (features + 1) * columns, inside, 0.0)
    own = part_totals + (first + n) * 4
    weight, pairs = tl.load(own, n < count, 0.0), tl.load(own + 2, n < count, 0.0)
    tile, mean = _centre(mean, origins, drifts, weight, pairs, INTERCEPT)
    factor, residual = _fold(factor, residual, tile * tl.sqrt(weight)[:, None], features)
    residual = _add_norms(residual, tl.load(pointers + (features + 2) * columns, inside, 0.0))
    used, logs = tl.sum(tl.load(own + 1, n < count, 0.0)), tl.sum(tl.load(own + 3, n < count, 0.0))
    _store(lines, totals, program, factor, residual, mean, used, logs, features, columns)


@triton.jit
def _of_no_rows(H: tl.constexpr, P: tl.constexpr):
    """The factor, the residuals, and the mean as (origin, drift, weight, pair weight)."""
    line, zero = tl.zeros((P,), tl.float64), tl.full((), 0, tl.float64)
    return tl.zeros((H, P), tl.float64), line, (line, line, zero, zero)


@triton.jit
def _centre(mean, values, drifts, weight, pairs, INTERCEPT: tl.constexpr):
    """The rows `values + drifts` as they must be weighted and folded in, and the mean with those rows.

    The gap between two means adds W1 W2 / (W1 + W2) gap² to the products. That needs no row of its own: moving all
    the new rows off their own mean by sqrt(W1 / (W1 + W2)) gap adds the same.
    """
    origin, drift, old_weight, old_pairs = mean
    new_weight, is_heaviest = tl.sum(weight), tl.arange(0, weight.shape[0]) == tl.argmax(weight, 0)
    boost = tl.where(new_weight < TINY, 2.0**100, 1.0)  # a subnormal number has no reciprocal
    share, total = tl.where(weight != 0, weight * boost * (1 / (new_weight * boost)), 0.0), old_weight + new_weight
    old_share, new_share = tl.where(total != 0, old_weight / total, 0.0), tl.where(total != 0, new_weight / total, 0.0)
    # W - sum(w²) / W, from terms that do not cancel.
    new_pairs = tl.sum(tl.where(is_heaviest, 0.0, weight * (1 - share + tl.max(share))) + pairs * share)
    all_pairs = old_pairs * old_share + new_pairs * new_share
    all_pairs += 2 * tl.minimum(old_weight, new_weight) * tl.maximum(old_share, new_share)
    if INTERCEPT:
        about = tl.sum(tl.where(is_heaviest[:, None], values, 0.0), 0)  # so that a constant column becomes exactly 0
        about += tl.sum((values - about[None, :] + drifts) * share[:, None], 0)
        values = values - about[None, :] + drifts
        rest = tl.sum(values * share[:, None], 0)
        gap = (about - origin) + (rest - drift)
        root = tl.where(total != 0, tl.sqrt(old_weight) / tl.sqrt(total), 0.0)  # the share may have underflowed
        values += (root * gap - rest)[None, :]
        base = tl.where(new_weight > old_weight, about, origin)
        rest = tl.where(new_weight > old_weight, rest - gap * old_share, drift + gap * new_share)
        origin = base + rest
        drift = (base - origin) + rest
    return values + total * 0, (origin, drift, total, all_pairs)  # NaN if the weights overflow


@triton.jit
def _fold(factor, residual, tile, features):
    """Reflection j is I + scale [lead; v] [lead; v]^T, on the factor's row j and the tile."""
    i, c = tl.arange(0, factor.shape[0])[:, None], tl.arange(0, factor.shape[1])
    for j in range(features):
        line, v = tl.sum(tl.where(i == j, factor, 0.0), 0), tl.sum(tl.where(c[None, :] == j, tile, 0.0), 1)
        head = tl.sum(tl.where(c == j, line, 0.0))
        size = tl.maximum(tl.maximum(tl.max(tl.abs(v)), tl.abs(head)), tl.full((), TINY, tl.float64))
        v, head = v * (1 / size), head * (1 / size)
        tail = tl.sum(v * v)
        norm = tl.sqrt(tl.fma(head, head, tail))
        diagonal = tl.where(tail == 0, head, tl.where(head < 0, norm, -norm))
        lead = head - diagonal
        scale = tl.where(tail != 0, 1 / (diagonal * lead), 0.0)
        effect = tl.where(c > j, tl.fma(lead, line, tl.sum(v[:, None] * tile, 0)) * scale, 0.0)
        line = tl.where(c == j, diagonal * size, tl.where(c < j, 0.0, tl.fma(lead, effect, line)))
        factor = tl.where(i == j, line[None, :], factor)
        tile = tl.fma(v[:, None], effect[None, :], tile)
    return factor, _add_norms(residual, tile)


@triton.jit
def _add_norms(norms, tile):
    """The norms of the columns of `norms` on top of the tile."""
    size = tl.maximum(tl.maximum(tl.max(tl.abs(tile), 0), norms), tl.full((), TINY, tl.float64))
    norms, tile = norms * (1 / size), tile * (1 / size)[None, :]
    return tl.sqrt(tl.fma(norms, norms, tl.sum(tile * tile, 0))) * size


@triton.jit
def _store(lines, totals, number, factor, residual, mean, used, logs, features, columns):
    i, c = tl.arange(0, factor.shape[0])[:, None], tl.arange(0, factor.shape[1])
    line = lines + number * (features + 3) * columns + c
    tl.store(line, mean[0], c < columns)
    tl.store(line[None, :] + (1 + i) * columns, factor, (i < features) & (c < columns)[None, :])
    tl.store(line + (features + 1) * columns, mean[1], c < columns)
    tl.store(line + (features + 2) * columns, tl.where(c < features, 0.0, residual), c < columns)
    numbers = mean[2], used, mean[3], logs
    for k in tl.static_range(4):
        tl.store(totals + number * 4 + k, numbers[k])
