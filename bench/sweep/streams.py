"""`Accumulator`, from the first piece to the model, beside running sums of products and a running QR factor."""

from functools import partial

import torch

import torchlinreg as tlr

from .by_hand import design, has_same_slopes, in_each_dtype, solve
from .cases import build, draw, size
from .timing import race

MAX_PIECES = 200


def accumulated(case, pieces):
    accumulator = tlr.Accumulator(nan_policy=case.nan_policy)
    for piece in pieces:
        accumulator.update(*piece)
    return accumulator.fit(float(case.option == "ridge"))


def summed(case, pieces, dtype):
    gram = right = 0
    for piece in pieces:
        A, weighted, y = design(case, *piece, dtype)
        gram, right = gram + weighted.mT @ A, right + weighted.mT @ y
    return solve(case, gram, right)


def factored(case, pieces):
    terms, tops = case.features + 1, []
    for X, y, weights in pieces:
        _, weighted, y = design(case, X, y, None if weights is None else weights.double().sqrt(), torch.float64)
        rows = torch.cat([weighted, y * weighted[..., -1:]], -1)
        tops = [torch.linalg.qr(torch.cat([*tops, rows], -2), mode="r").R[..., :terms, :]]
    return torch.linalg.solve_triangular(*tops[0].tensor_split([terms], -1), upper=True)[..., :-1, :]


def measure(rng, numbers):
    case = draw(rng, numbers, lambda case: case.rows > 2 * case.features + 4)
    count, axis = max(2, size(rng, min(case.rows, MAX_PIECES))), int(case.batch > 1)
    X, y, weights = ([None] * count if t is None else t.tensor_split(count, axis) for t in build(case))
    pieces = list(zip(map(case.held, X), map(case.held, y), weights, strict=True))
    peers = in_each_dtype("torch sums", case, partial(summed, case, pieces))
    if case.design == "ill" and case.option != "ridge":
        peers["torch QR"] = partial(factored, case, pieces)
    yield from race("Accumulator", f"{case} {count} pieces", partial(accumulated, case, pieces), peers, has_same_slopes)
