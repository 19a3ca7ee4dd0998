"""The working targets and weights of a Newton step. A program takes a tile of T rows of each of G problems."""

import triton
import triton.language as tl

from ....problem import loss

MIN_CHANCE = tl.constexpr(1 / loss.Logistic.reach)


@triton.jit(do_not_specialize=["count", "rows", "tiles"])
def reweight_logistic(
    scores, previous, signs, weights, targets, working_weights, moves, count, rows, tiles,
    G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.reweight` for `loss.Logistic`. `moves` (count, tiles) gets the largest move in each tile."""
    program = tl.program_id(0).to(tl.int64)
    problem, tile = program // tiles * G + tl.arange(0, G), program % tiles
    row = tile * T + tl.arange(0, T)
    place, inside = problem[:, None] * rows + row[None, :], (problem < count)[:, None] & (row < rows)[None, :]
    score, sign = tl.load(scores + place, inside, 0.0), tl.load(signs + place, inside, 0.0)
    move = score if previous is None else score - tl.load(previous + place, inside, 0.0)

    # The odds of the less likely label are at most 1, so nothing overflows.
    odds, right = tl.exp(-tl.abs(score)), score * sign > 0
    likelier = 1 / (1 + odds)
    chance, other = tl.where(right, likelier, odds * likelier), tl.where(right, odds * likelier, likelier)
    least = tl.full((G, T), MIN_CHANCE, tl.float64)
    chance = tl.where(chance < least, least, chance)
    curvature = chance * other
    if weights is not None:
        weight = tl.load(weights + place, inside, 0.0)
        curvature, move = curvature * weight, tl.where(weight == 0, 0.0, move)
    tl.store(targets + place, score + sign / chance, inside)
    tl.store(working_weights + place, tl.where(curvature == curvature, curvature, 0.0), inside)
    tl.store(moves + problem * tiles + tile, tl.max(tl.where(move == move, tl.abs(move), 0.0), 1), problem < count)
