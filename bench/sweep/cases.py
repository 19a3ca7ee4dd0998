"""Random shapes, and data for them as users hold it."""

import math
from typing import NamedTuple

import pandas as pd
import polars as pl
import torch

from torchlinreg.kernels import routing

from .timing import THREADS, use_threads

MAX_BATCH, MAX_ROWS, MAX_FEATURES, MAX_TARGETS = 10**6, 2 * 10**7, 2000, 10**5
TENSORS, FRAMES = ("tensor", "transposed", "sliced"), ("pandas", "polars")
# The sizes at which a route changes. Those that are costs have no one size; random shapes lie on both sides of them.
EDGES = {
    kind: [value for name, value in vars(routing).items() if name.endswith(kind)]
    for kind in ("ROWS", "FEATURES", "TARGETS")
}


class Case(NamedTuple):
    batch: int  # 1 is no batch dimension
    rows: int
    features: int
    targets: int  # 1 is no dimension of targets
    dtype: torch.dtype
    holder: str
    option: str
    design: str
    threads: int

    def __str__(self):
        return f"{self[:4]} " + " ".join(str(value).removeprefix("torch.") for value in self[4:])

    @property
    def nan_policy(self):
        return "omit" if self.option == "omit" else "raise"

    def held(self, tensor):
        """X or y as the caller holds it. A DataFrame has its numbers column by column."""
        if self.holder == "pandas":
            return pd.DataFrame(tensor.numpy()) if tensor.ndim == 2 else pd.Series(tensor.numpy())
        if self.holder == "polars":
            return pl.DataFrame(tensor.numpy(), orient="row") if tensor.ndim == 2 else pl.Series(tensor.numpy())
        return tensor.numpy() if self.holder == "numpy" else tensor


def size(rng, most, kind=None):
    """Even on a log scale; one in six is the last size before an edge, or the first after it."""
    edges = [edge for edge in EDGES.get(kind, ()) if edge < most]
    return rng.choice(edges) + rng.randint(0, 1) if edges and rng.random() < 1 / 6 else round(most ** rng.random())


def draw(rng, numbers, suits=lambda case: True):
    """A case that `suits`. This also sets the threads."""
    while True:
        batch = rng.choice([1, size(rng, MAX_BATCH)])
        rows, features = max(2, size(rng, MAX_ROWS, "ROWS")), size(rng, MAX_FEATURES, "FEATURES")
        targets = rng.choice([1, 1, 1, size(rng, 10), size(rng, MAX_TARGETS, "TARGETS")])
        dtype = rng.choice([torch.float32, torch.float64] * 5 + [torch.float16, torch.bfloat16])
        holders = ["tensor"] * 3 + ["transposed", "sliced"]
        frame = rng.choice(FRAMES) if dtype.itemsize > 2 else "pandas"
        holders += ["numpy", frame if batch == 1 else "tensor"] * (dtype is not torch.bfloat16)
        case = Case(
            batch, rows, features, targets, dtype, rng.choice(holders),
            option=rng.choice(["plain"] * 3 + ["weights", "mask", "omit", "ridge"]),
            design=rng.choice(["random"] * 4 + ["far", "ill", "low rank"]),
            threads=rng.choice([1, THREADS, THREADS]),
        )  # fmt: skip
        data = batch * (rows * (features + targets) + features * targets)
        if 100 <= data < numbers and data * min(rows, features) < 500 * numbers and suits(case):
            use_threads(case.threads)
            return case


def build(case):
    """X (B, N, D), y (B, N[, K]) and the weights (B, N) or None, as tensors."""
    batch, rows, features, targets = case[:4]
    wide = torch.promote_types(case.dtype, torch.float32)
    X = torch.randn(batch, rows, features, dtype=wide) + 100 * (case.design == "far")
    if case.design in ("ill", "low rank") and features > 1:
        gap = 0 if case.design == "low rank" else 1e-7 if wide is torch.float64 else 1e-3
        X[..., features // 2] = X[..., 0] + gap * X[..., features // 2]
    y = X @ torch.randn(batch, features, targets, dtype=wide) + torch.randn(batch, rows, targets, dtype=wide)
    X, y, weights = X.to(case.dtype), y.to(case.dtype), None
    if case.option in ("weights", "mask"):
        weights = torch.rand(batch, rows, dtype=wide)
        weights[:, :2] = 1
        weights = weights > 0.1 if case.option == "mask" else weights
    elif case.option == "omit":
        X[:, 2:, 0][torch.rand(batch, rows - 2) < 0.05] = math.nan
    if case.holder in ("transposed", *FRAMES):
        X = X.mT.contiguous().mT
    elif case.holder == "sliced":
        X, y = torch.cat([X, y], -1).tensor_split([features], -1)
    y = y[..., 0] if targets == 1 else y
    return tuple(t[0] if batch == 1 and t is not None else t for t in (X, y, weights))
