"""`linalg.lstsq`, real and complex, beside each of torch's drivers."""

from functools import partial

import torch

import torchlinreg as tlr

from .cases import TENSORS, build, draw
from .fit import RIGHT
from .timing import race


def has_same_solution(ours, theirs):
    gaps, sizes = ((ours.solution - theirs.solution).norm(dim=-2), ours.solution.norm(dim=-2))
    return (gaps <= RIGHT[sizes.dtype] * (1 + sizes)).all()


def measure(rng, numbers):
    case = draw(rng, numbers // 2, lambda c: c.holder in TENSORS and c.dtype in RIGHT and c.option == "plain")
    A, B, _ = build(case)
    B = B[..., None] if case.targets == 1 else B
    if is_complex := rng.random() < 1 / 3:
        A, B = (torch.complex(t, t.flip(-2)) for t in (A, B))
    rcond = None if case.design != "low rank" else 1e-5 if case.dtype is torch.float32 else 1e-12
    peers = {f"torch {d}": partial(torch.linalg.lstsq, A, B, rcond, driver=d) for d in ("gels", "gelsy", "gelsd")}
    label = f"{case}{' complex' * is_complex}"
    yield from race("linalg.lstsq", label, partial(tlr.linalg.lstsq, A, B), peers, has_same_solution)
