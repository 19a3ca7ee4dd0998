"""Exact answers in rational arithmetic, and the error that the promises allow. No torchlinreg here."""

from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
F32, F64 = torch.float32, torch.float64
NAN, INF = float("nan"), float("inf")


def randn(*shape, dtype=F64):
    return torch.randn(*shape, dtype=F64).to(dtype)


def array(value):
    return value.detach().cpu().double().numpy() if torch.is_tensor(value) else np.asarray(value, dtype=float)


def rational(value):
    return np.vectorize(Fraction, otypes=[object])(array(value))


def assert_close(got, want, tol=1e-10):
    got, want = array(got), array(want)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol)


def _reduce(matrix):
    """The non-zero rows of the reduced row echelon form, and their pivot columns."""
    matrix, pivots = matrix.copy(), []
    for column in range(matrix.shape[1]):
        top = len(pivots)
        found = [row for row in range(top, len(matrix)) if matrix[row, column]]
        if found:
            matrix[[top, found[0]]] = matrix[[found[0], top]]
            line = matrix[top] / matrix[top, column]
            matrix -= np.outer(matrix[:, column], line)
            matrix[top] = line
            pivots.append(column)
    return matrix[: len(pivots)], pivots


def _products(A, weights):
    """A^T W A, summed in integers."""
    scales = [max(number.denominator for number in column) for column in (*A.T, weights)]
    whole = np.vectorize(int, otypes=[object])(np.c_[A, weights] * np.array(scales, dtype=object))
    sums = (whole[:, :-1] * whole[:, -1:]).T @ whole[:, :-1]
    return sums * np.array([[Fraction(1, p * q * scales[-1]) for q in scales[:-1]] for p in scales[:-1]])


class Exact(NamedTuple):
    coef: np.ndarray
    intercept: float
    rank: int
    scales: np.ndarray  # the norms of the weighted, centred columns, with the ridge below
    size: float  # the larger of |coef * scales| and |centred y|
    kappa: float
    residual: float  # over |coef * scales|
    rational: tuple

    def error(self, coef):
        return np.linalg.norm((array(coef) - self.coef) * self.scales) / (self.size or 1)

    def allowed(self, dtype, last_digits=False):
        if last_digits and dtype == F64 and self.rank == len(self.coef) and self.kappa <= 1e10:
            return max(1e-13, 1e-31 * self.kappa**2)
        if dtype == F32:
            return max(1e-6, 1e-14 * self.kappa**2)
        return max(1e-13, 10 * 2.0**-52 * self.kappa * (1 + self.kappa * self.residual))

    def residuals(self, X, y):
        coef, intercept = self.rational
        return (rational(y) - rational(X) @ coef - intercept).astype(float)


def exact(X, y, weights=None, ridge=0.0, intercept=True):
    """The solution of least norm of one problem with one target."""
    weights = np.ones(len(X)) if weights is None else array(weights)
    X, y, weights = array(X)[weights != 0], array(y)[weights != 0], weights[weights != 0]
    sums = _products(rational(np.c_[np.ones(len(X)), X, y]), rational(weights))
    mean = sums[0, 1:] / sums[0, 0] * intercept
    centred, features = sums[1:, 1:] - np.outer(sums[0, 1:], mean), X.shape[1]
    centred[range(features), range(features)] += Fraction(float(ridge))
    rows, _ = _reduce(centred[:-1])
    C, b = rows[:, :-1], rows[:, -1:]
    coef = C.T @ _reduce(np.c_[C @ C.T, b])[0][:, -1] if len(C) else np.array([Fraction(0)] * features)
    offset = mean[-1] - mean[:-1] @ coef

    scales = np.array([_root(centred[j, j]) for j in range(features)])
    Z = (rational(X) - mean[:-1]).astype(float) * np.sqrt(weights)[:, None]
    Z = np.r_[Z, np.sqrt(float(ridge)) * np.eye(features)] / np.where(scales > 0, scales, 1)
    singular = np.linalg.svd(Z, compute_uv=False)[: len(C)]
    norm = _root(sum(coef * coef * centred.diagonal()[:-1]))
    residual = _root(centred[-1, -1] - centred[-1, :-1] @ coef) / norm if norm else 0.0
    kappa = singular[0] / singular[-1] if len(C) else 1.0
    size = max(norm, _root(centred[-1, -1]))
    return Exact(coef.astype(float), float(offset), len(C), scales, size, kappa, residual, (coef, offset))


def _root(number):
    """The square root of a fraction that may lie outside the range of a float."""
    half = (number.numerator.bit_length() - number.denominator.bit_length()) // 2
    return float(number / Fraction(4) ** half) ** 0.5 * 2.0**half


def assert_promised(model, X, y, last_digits=False, **options):
    """An unbatched model of one target has the exact rank, and coef and intercept as promised."""
    truth = exact(X, y, **options)
    allowed = truth.allowed(model.coef.dtype, last_digits)
    assert model.rank == truth.rank
    assert truth.error(model.coef) <= allowed
    # The intercept inherits each slope's error, times that column's distance from zero.
    rows = np.ones(len(X), bool) if options.get("weights") is None else array(options["weights"]) != 0
    reach = np.abs(array(X)[rows]).max(0) @ (truth.size / np.where(truth.scales > 0, truth.scales, INF))
    assert abs(model.intercept.item() - truth.intercept) <= allowed * (reach + np.abs(array(y)[rows]).max())


def conditioned(rows, features, kappa, dtype=F64, noise=0.1):
    """A problem whose design has about this condition number."""
    left, right = torch.linalg.qr(randn(rows, features)).Q, torch.linalg.qr(randn(features, features)).Q
    X = left * rows**0.5 * kappa ** -torch.linspace(0, 1, features, dtype=F64) @ right
    return X.to(dtype), (X @ randn(features) + noise * randn(rows)).to(dtype)


def constructed(batch, rows, features, targets=1, dtype=F64):
    """(X, y, coef, intercept) of any size, with a known answer and a residual that is not zero.

    Everything is a small integer. Rows come in equal pairs with opposite residuals.
    """
    half = torch.randint(-20, 21, (*batch, rows // 2, features)) + torch.randint(-30, 31, (features,))
    coef, intercept = torch.randint(-5, 6, (*batch, features, targets)), torch.randint(-9, 10, (*batch, targets))
    noise = torch.randint(-50, 51, (*batch, rows // 2, targets))
    X, order = torch.cat([half, half, half[..., : rows % 2, :] + 1], -2).double(), torch.randperm(rows)
    y = X @ coef.double() + intercept[..., None, :] + torch.cat([noise, -noise, 0 * noise[..., : rows % 2, :]], -2)
    return X[..., order, :].to(dtype), y[..., order, :].to(dtype), coef, intercept
