"""The working targets and weights of a Newton step. A program takes a tile of T rows of each of G problems."""

import triton
import triton.language as tl

from ....problem import formulas, loss


@triton.jit
def _where(condition, yes, no):
    return tl.where(condition, yes, no)


@triton.jit
def _abs(value):
    return tl.abs(value)


@triton.jit
def _exp(value):
    return tl.exp(value)


@triton.jit
def _at_most(value, limit):
    return tl.where(value > limit, limit, value)


@triton.jit
def _at_least(value, limit):
    return tl.where(value < limit, limit, value)


def _jit(formula):
    """A formula as device code, which may only see constexpr globals."""
    names = dict(where=_where, abs=_abs, exp=_exp, at_most=_at_most, at_least=_at_least, Any=tl.tensor, tl=tl)
    numbers = {name: tl.constexpr(value) for name, value in vars(loss).items() if isinstance(value, float)}
    return triton.jit(formulas.rebound(formula, **names, **numbers))


LOSSES = loss.Logistic, loss.Poisson, loss.Huber
logistic_parabola, poisson_parabola, huber_parabola = (_jit(kind.parabola) for kind in LOSSES)
smooth_change, huber_change = _jit(loss.Loss.change), _jit(loss.Huber.change)


@triton.jit(do_not_specialize=["count", "rows", "tiles", "problem_step", "row_step", "reach"])
def reweight_rows(
    scores, previous, labels, weights, parameters, targets, working_weights, changes,
    count, rows, tiles, problem_step, row_step, reach,
    LOSS: tl.constexpr, G: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.reweight` for `LOSSES[LOSS]`. `changes` (count, tiles) gets the largest change in each tile.

    The two steps lead through the parameters. The reach comes as a whole number, as a float would be float32.
    """
    program = tl.program_id(0).to(tl.int64)
    problem, tile = program // tiles * G + tl.arange(0, G), program % tiles
    row = tile * T + tl.arange(0, T)
    place, inside = problem[:, None] * rows + row[None, :], (problem < count)[:, None] & (row < rows)[None, :]
    score, y, zeros = (
        tl.load(scores + place, inside, 0.0),
        tl.load(labels + place, inside, 0.0),
        tl.zeros((G, T), tl.float64),
    )
    before, parameter, reaches = zeros, zeros, zeros + reach.to(tl.float64)
    if previous is not None:
        before = tl.load(previous + place, inside, 0.0)
    if parameters is not None:
        parameter = tl.load(parameters + problem[:, None] * problem_step + row[None, :] * row_step, inside, 1.0)

    if LOSS == 0:
        step, curvature = logistic_parabola(score, y, parameter, reaches)
    elif LOSS == 1:
        step, curvature = poisson_parabola(score, y, parameter, reaches)
    else:
        step, curvature = huber_parabola(score, y, parameter, reaches)
    if LOSS == 2:
        change = huber_change(score, before, y, parameter, reaches)
    else:
        change = smooth_change(score, before, y, parameter, reaches)
    if weights is not None:
        weight = tl.load(weights + place, inside, 0.0)
        curvature, change = curvature * weight, tl.where(weight == 0, 0.0, change)
    tl.store(targets + place, score + step, inside)
    tl.store(working_weights + place, tl.where(curvature == curvature, curvature, 0.0), inside)
    tl.store(changes + problem * tiles + tile, tl.max(tl.where(change == change, change, 0.0), 1), problem < count)
