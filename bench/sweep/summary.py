"""`summarize` with its p-values, beside statsmodels and the textbook's formulas in torch and NumPy."""

import warnings
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.special import stdtr
from statsmodels.api import WLS

import torchlinreg as tlr

from .cases import build, draw
from .fit import RIGHT, breaks_lu, tensor_of
from .timing import race

COVS = ["classical"] * 3 + ["HC0", "HC1", "HC2", "HC3", "cluster", "cluster", "HAC", "HAC"]
MAX_LOOP = 30  # a loop over more fits than this is never the fastest


def regressors(case, X, weights):
    """[1 X] with omitted rows zeroed, and the weights or None."""
    X = tensor_of(X)
    if case.option == "omit":
        weights, X = ~X.isnan().any(-1), X.nan_to_num()
    return torch.nn.functional.pad(X, (1, 0), value=1.0), None if weights is None else weights.to(X.dtype)


def by_hand(xp, dtype, case, X, y, weights, cov, clusters=None, lags=None):
    """The standard errors (B, K, P), in the array library `xp`."""
    (A, weights), y = regressors(case, X, weights), tensor_of(y)
    A, y, rows = A.to(dtype), (y[..., None] if case.targets == 1 else y).to(dtype), case.rows
    if weights is not None:
        A, y, rows = (
            A * weights.sqrt()[..., None],
            y * weights.sqrt()[..., None],
            (weights != 0).sum(-1)[..., None, None],
        )
    if xp is np:
        A, y, rows = A.numpy(), y.numpy(), np.asarray(rows)
    bread, df = xp.linalg.inv(A.mT @ A), rows - A.shape[-1]
    params = bread @ (A.mT @ y)
    residuals = (y - A @ params).mT
    if cov == "classical":
        variance = (residuals**2).sum(-1)[..., None] / df * bread.diagonal(0, -2, -1)[..., None, :]
    elif cov.startswith("HC"):
        influence, squares = A @ bread, residuals**2
        if cov in ("HC2", "HC3"):
            squares = squares / (1 - (influence * A).sum(-1))[..., None, :] ** (int(cov[2]) - 1)
        variance = squares @ influence**2 * (rows / df if cov == "HC1" else 1)
    else:
        scores = (A @ bread)[..., None, :, :] * residuals[..., None]
        if cov == "HAC":
            variance = (scores**2).sum(-2)
            for lag in range(1, lags + 1):
                variance += (
                    2
                    * (1 - lag / (lags + 1))
                    * xp.einsum("...np,...np->...p", scores[..., lag:, :], scores[..., :-lag, :])
                )
        else:
            labels, codes = clusters.unique(return_inverse=True)
            scores, count = torch.as_tensor(scores), len(labels)
            sums = scores.new_zeros(*scores.shape[:-2], count, A.shape[-1]).index_add_(-2, codes, scores)
            variance, df = xp.asarray(sums.square().sum(-2)) * (count / (count - 1) * (rows - 1) / df), count - 1
    stderr = np.asarray(variance**0.5)
    return stderr, 2 * stdtr(np.asarray(df), -np.abs(np.asarray(params.mT) / stderr))


def statsmodels(case, X, y, weights, cov, clusters=None, lags=None):
    A, weights = regressors(case, X, weights)
    A, y = (
        A.double().numpy().reshape(case.batch, case.rows, -1),
        tensor_of(y).numpy().reshape(case.batch, case.rows, -1),
    )
    results = []
    for b, k in product(range(case.batch), range(case.targets)):
        own = 1.0 if weights is None else weights.numpy().reshape(case.batch, -1)[b]
        used = slice(None) if weights is None else own != 0
        keywords = {"cluster": clusters is None or dict(groups=clusters.numpy()[used]), "HAC": dict(maxlags=lags)}
        model = WLS(y[b, used, k], A[b, used], own if weights is None else own[used], hasconst=True)
        fitted = model.fit(cov_type=cov.replace("classical", "nonrobust"), cov_kwds=keywords.get(cov), use_t=True)
        results.append((fitted.bse, fitted.pvalues))
    return np.stack(results, 1)


def has_same_errors(case, ours, theirs):
    """Where we find that the data cannot tell, any answer passes."""
    stderr = ours[0].mT if case.targets > 1 else ours[0]
    gaps = (torch.as_tensor(theirs[0]).reshape(stderr.shape) / stderr - 1).abs()
    return ((gaps <= RIGHT[stderr.dtype]) | stderr.isnan()).all()


def suits(case):
    matrices = case.batch * case.targets * (case.features + 1) * (case.rows + case.features)
    return case.rows >= 1.5 * case.features + 10 and case.option != "ridge" and matrices * case.features < 10**9


def measure(rng, numbers):
    case = draw(
        rng, numbers, lambda case: suits(case) and case.batch * case.rows * case.targets * case.features < numbers
    )
    (X, y, weights), options = build(case), dict(cov=rng.choice(COVS))
    if options["cov"] == "cluster":
        options["clusters"] = torch.randperm(case.rows) % max(3, round((case.rows / 4) ** rng.random()))
    elif options["cov"] == "HAC":
        options["lags"] = round(min(case.rows - 1, 30) ** rng.random())
    X, y = case.held(X), case.held(y)

    def ours():
        summary = tlr.summarize(X, y, weights=weights, nan_policy=case.nan_policy, **options)
        return summary.stderr, summary.pvalues

    dtypes = {torch.promote_types(case.dtype, torch.float32), torch.float64}
    libraries = [np] if breaks_lu(case.batch, case.features) else [torch, np]
    peers = {f"{xp.__name__} {dtype}": partial(by_hand, xp, dtype) for xp in libraries for dtype in dtypes}
    peers |= {"statsmodels": statsmodels} if case.batch * case.targets <= MAX_LOOP else {}
    peers = {name: partial(peer, case, X, y, weights, **options) for name, peer in peers.items()}
    with warnings.catch_warnings(action="ignore"):
        yield from race("summarize", f"{case} {options['cov']}", ours, peers, partial(has_same_errors, case))
