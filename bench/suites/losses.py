"""Linear probes, and Poisson and Huber fits. An error is the worst in a chance, a log mean or a fitted value."""

import warnings
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy, one_hot, pad

import torchlinreg as tlr

from ..cases import Case, Floor, Job

RIDGE = 30.0
CHECKED_ROWS = 2000


def embeddings(rows, features, classes, correlated=True):
    """Clouds of points that overlap. As in a network's features, the j-th principal variance is 1 / j of the first."""
    y, rotation = torch.randint(classes, (rows,)), torch.linalg.qr(torch.randn(features, features))[0]
    means = torch.randn(classes, features) * (1.5 + np.log10(classes)) / features**0.5
    spreads = (features / torch.arange(1, features + 1) / np.log(features)).sqrt()
    X = torch.randn(rows, features) + means[y]
    return (X * spreads) @ rotation + 0.3 * torch.randn(features) if correlated else X, y


def probe(rows, features, classes, correlated):
    """The reference is our fit in float64, once its gradient is seen to vanish."""
    X, y = embeddings(rows, features, classes, correlated)

    def chances(planes, design):
        logits = design @ torch.as_tensor(planes[0]).double().reshape(features, -1) + torch.as_tensor(planes[1])
        return (pad(logits, (1, 0)) if classes == 2 else logits).softmax(1)

    exact = X.double()
    best = ours((exact, y))()
    gradient = exact.T @ (chances(best, exact) - one_hot(y))[:, -best[1].numel() :]
    assert (gradient + RIDGE * best[0].view(features, -1)).abs().max() < 1e-9 * rows
    some = exact[:CHECKED_ROWS].clone()
    return Job([X, y], lambda planes: float((chances(planes, some) - chances(best, some)).abs().max()), (X, y))


def ours(data):
    fit = tlr.fit_multinomial if data[1].max() > 1 else tlr.fit_logistic
    return lambda: ((model := fit(*data, ridge=RIDGE)).coef, model.intercept)


def sklearn_lbfgs(data, tol, threads=None):
    """Its BLAS and its OpenMP threads can get in each other's way, so that one thread is quicker."""
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import ThreadpoolController

    pools = ThreadpoolController()

    def call():
        with config_context(assume_finite=True), warnings.catch_warnings(action="ignore"), pools.limit(limits=threads):
            model = LogisticRegression(C=1 / RIDGE, tol=tol, max_iter=2000).fit(*(t.numpy() for t in data))
        return model.coef_.T, model.intercept_

    return call


def torch_lbfgs(data, tol):
    """On centred columns, which saves it most of its steps."""
    X, y = data

    def call():
        centred = X - (mean := X.mean(0))
        coef, level = (torch.zeros(int(y.max()) + 1, n, requires_grad=True) for n in (X.shape[1], 1))
        optimizer = torch.optim.LBFGS(
            [coef, level], max_iter=2000, tolerance_grad=tol, history_size=20, line_search_fn="strong_wolfe"
        )

        def loss():
            optimizer.zero_grad()
            total = cross_entropy(torch.addmm(level, coef, centred.T)[None], y[None])
            (total := total + RIDGE / 2 / len(X) * coef.square().sum()).backward()
            return total

        optimizer.step(loss)
        return coef.detach().T, level.detach()[:, 0] - coef.detach() @ mean

    return call


def counts(problems, rows, features):
    X = torch.randn(1, rows, features, dtype=torch.float64)
    slopes = 0.3 * torch.randn(problems, features, dtype=torch.float64)
    y = torch.poisson((slopes @ X[0].T + 1 + torch.randn(problems, 1)).exp())
    return planes_job(X, y, poisson_by_hand((X, y), 1e-12))


def outliers(problems, rows, features, delta):
    X = torch.randn(problems, rows, features, dtype=torch.float64)
    noise = torch.randn_like(X[..., 0]) * torch.where(torch.rand(problems, rows) < 0.1, 10, 1)
    y = (X @ torch.randn_like(X[:, :1]).mT)[..., 0] + 1 + noise
    return planes_job(X, y, huber_by_hand((X[:200], y[:200]), delta, 1e-12))


def planes_job(X, y, reference):
    """The results are (B, 1 + D). The reference may have only the first problems."""
    want = reference()
    terms = pad(X[: len(want)], (1, 0), value=1.0)
    return Job([X, y], lambda found: float((terms @ (found[: len(want)] - want)[..., None]).abs().max()), (X, y))


def planes(fit, data, **options):
    return lambda: torch.cat([(model := fit(*data, **options)).intercept[:, None], model.coef], 1)


def solve(gram, right):
    return torch.cholesky_solve(right[..., None], torch.linalg.cholesky_ex(gram)[0])[..., 0]


def poisson_by_hand(data, tol=1e-4):
    """Newton's steps square the error, so the last one is far below `tol`. All Hessians come from one product."""
    X, y = data

    def call():
        A = pad(X[0], (1, 0), value=1.0)
        pairs, coef = (A[:, :, None] * A[:, None]).flatten(1), (y + 0.5).log() @ torch.linalg.pinv(A).T
        while True:
            mean = (coef @ A.T).exp_()
            step = solve((mean @ pairs).view(len(y), A.shape[1], -1), (y - mean) @ A)
            coef += step
            if step.abs().max() < tol:
                return coef

    return call


def huber_by_hand(data, delta, tol=1e-8):
    """This `tol` just gives the accuracy that we promise. It drops finished problems once they are half of the rest."""
    X, y = data

    def call():
        A, b, left = pad(X, (1, 0), value=1.0), y, torch.arange(len(y))
        weights, coef = torch.ones_like(y), torch.zeros_like(A[:, 0])
        found = torch.empty_like(coef)
        for _ in range(1000):
            weighted, before = (A * weights[..., None]).mT, coef
            found[left] = coef = solve(weighted @ A, (weighted @ b[..., None])[..., 0])
            if not (running := (coef - before).abs().amax(1) > tol).any():
                break
            if 2 * running.sum() <= len(left):
                A, b, left, coef = A[running], b[running], left[running], coef[running]
            sizes = (b - (A @ coef[..., None])[..., 0]).abs_()
            own = delta or 1.345 / 0.6744897501960817 * torch.from_numpy(np.median(sizes.numpy(), 1, keepdims=True))
            weights = (own / sizes).clamp_(max=1.0)
        return found

    return call


def case(name, build, contenders, tolerance, floor):
    peers = tuple(dict.fromkeys(peer.split(",")[0] for peer in contenders))[1:]
    return Case(name, build, contenders, tolerance, [Floor(name, "tlr", peers, floor)])


def probe_case(rows, features, classes, floor, correlated=True, tol=1e-6):
    """At this `tol` the peers are still no more accurate than ours."""
    contenders = {"tlr": ours, "scikit-learn, L-BFGS": partial(sklearn_lbfgs, tol=tol)}
    contenders["scikit-learn, L-BFGS, one thread"] = partial(sklearn_lbfgs, tol=tol, threads=1)
    contenders |= {"torch.optim.LBFGS": partial(torch_lbfgs, tol=tol)} if classes > 2 else {}
    name = f"{f'probe, {classes} classes' if classes > 2 else 'logistic'}, {rows:,}×{features}, float32"
    name += "" if correlated else ", uncorrelated"
    return case(name, partial(probe, rows, features, classes, correlated), contenders, 1e-4, floor)


def huber_case(what, delta, floor):
    contenders = {
        "tlr": partial(planes, tlr.fit_huber, delta=delta),
        "IRLS in torch": partial(huber_by_hand, delta=delta),
    }
    return case(f"Huber, {what}, 4,000 of 151×5", partial(outliers, 4000, 151, 5, delta), contenders, 1e-7, floor)


POISSON = {"tlr": partial(planes, tlr.fit_poisson), "IRLS in torch": poisson_by_hand}
CASES = [
    probe_case(20_000, 512, 10, 3),
    probe_case(20_000, 512, 100, 2.5),
    probe_case(30_000, 300, 2, 1),
    probe_case(16_000, 640, 2, 1),
    probe_case(16_000, 640, 2, 1, correlated=False),  # where plain L-BFGS needs only a few steps
    case("Poisson, 2,000 of one 400×7 design", partial(counts, 2000, 400, 7), POISSON, 1e-7, 2),
    huber_case("given delta", 1.345, 8),
    huber_case("own delta", None, 4),
]
