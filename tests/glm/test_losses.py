"""What the logistic, Poisson and Huber fits share, and each against statsmodels."""

from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
import torch

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import DATA, F32, F64, NAN, array, assert_close, randn

DELTA = 0.75
# The call, targets drawn about some scores, and the slope of a row's loss in its score.
LOSSES = {
    "logistic": (tlr.fit_logistic, lambda s: s.sigmoid().bernoulli(), lambda s, y: s.sigmoid() - y),
    "poisson": (tlr.fit_poisson, lambda s: torch.poisson(s.exp()), lambda s, y: s.exp() - y),
    "huber": (
        partial(tlr.fit_huber, delta=DELTA),
        lambda s: s + torch.randn_like(s) ** 3,
        lambda s, y: (s - y).clamp(-DELTA, DELTA),
    ),
}
each_loss = pytest.mark.parametrize("fit, draw, slope", LOSSES.values(), ids=LOSSES)


@each_loss
def test_all_penalties_at_once_for_several_targets(fit, draw, slope, device):
    """A minimum is a fixed point of a proximal gradient step."""
    X, weights, shares = randn(2, 70, 4), torch.rand(2, 70, dtype=F64), torch.tensor([0, 0.5, 1, 2], dtype=F64)
    y, lasso = draw(0.4 * X @ randn(4, 2)), torch.tensor([[0.5, 3], [1, 0]], dtype=F64)
    options = dict(ridge=0.3, lasso=lasso.to(device), penalty_weights=shares.to(device), bounds=(-0.2, 0.3))
    model = fit(X.to(device), y.to(device), weights=weights.to(device), **options).cpu()
    pulls = weights[..., None] * slope(X @ model.coef + model.intercept[:, None], y)
    ahead = model.coef - X.mT @ pulls - 0.3 * shares[:, None] * model.coef
    shrunk = ahead.sign() * (ahead.abs() - lasso[:, None] * shares[:, None]).clamp(min=0)
    assert_close(shrunk.clamp(-0.2, 0.3), model.coef, 1e-8)
    assert_close(pulls.sum(1), torch.zeros(2, 2), 1e-8)
    assert model.converged.tolist() == [[True, True]] * 2


@each_loss
def test_units_collinear_columns_and_gaps_in_runs(fit, draw, slope, small_work_space):
    X, units = randn(160, 2), torch.tensor([1e-10, 1e12], dtype=F64)
    y = draw(0.4 * X.sum(1))
    want, X[0] = fit(X[1:], y[1:]), NAN
    assert_close(fit(X * units, y, nan_policy="omit").coef * units, want.coef, 1e-8)
    model = fit(torch.cat([X, 2 * X[:, :1]], 1), y, nan_policy="omit")
    assert_close(model.coef, want.coef[[0, 1, 0]] * torch.tensor([0.2, 1, 0.4], dtype=F64), 1e-8)
    assert model.rank == 2 and model.n_rows == 159


@each_loss
def test_gradients(fit, draw, slope):
    X = randn(40, 3)
    y = draw(X[:, 0] - 0.5 * X[:, 1])

    def call(X, weights, ridge, lasso):
        model = fit(X, y, weights=weights, ridge=ridge, lasso=lasso)
        return model.coef, model.intercept

    inputs = [t.double().requires_grad_() for t in (X, 0.5 + torch.rand(40), torch.tensor(0.5), torch.tensor(1.5))]
    assert torch.autograd.gradcheck(call, inputs, eps=1e-5, fast_mode=True)


@pytest.mark.parametrize("name", ["poisson", "huber", "multinomial"])
def test_a_gpu_launches_as_much_for_any_batch(name, stand_in):
    X, y, counts = randn(2, 60, 2, dtype=F32), torch.randint(3, (2, 60)).float(), []
    stand_in("portable")
    for copies in 1, 8:
        data = X.repeat(copies, 1, 1), y.repeat(copies, 1)
        with Watch() as watch:
            getattr(tlr, f"fit_{name}")(*data)
        counts.append((len(watch.launches), len(watch.waits)))
    assert counts[0] == counts[1] and not watch.loops


def test_poisson_matches_statsmodels_for_rates_and_huge_counts():
    X, weights, offset = randn(3, 80, 3) + 2, 0.5 + torch.rand(3, 80, dtype=F64), randn(3, 80)
    y = torch.poisson((0.4 * X[..., 0] + offset).exp()) * torch.tensor([[1], [0.25], [1e9]])
    model = tlr.fit_poisson(X, y, weights=weights, offset=offset)
    for b in range(3):
        options = dict(family=sm.families.Poisson(), offset=array(offset[b]), var_weights=array(weights[b]))
        want = sm.GLM(array(y[b]), sm.add_constant(array(X[b])), **options).fit(tol=1e-12)
        assert_close(model.predict(X, offset)[b] / torch.tensor(want.mu), torch.ones(80), 1e-8)
        assert_close(model.deviance(X, y, offset, weights=weights)[b], want.deviance / weights[b].sum(), 1e-8)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.predict(X)


def test_poisson_without_a_minimum():
    X, y = torch.cat([randn(60, 1), (torch.arange(60) < 10)[:, None]], 1), torch.poisson(3 * torch.ones(3, 60))
    y[1, :10], y[2] = 0, 0
    for ridge, message, converged in (0.0, "category without events", [1, 0, 0]), (1.0, "only zeros", [1, 1, 0]):
        with pytest.raises(tlr.ConvergenceError, match=message) as caught:
            tlr.fit_poisson(X[None], y, ridge=ridge)
        assert caught.value.model.converged.tolist() == converged


def test_huber_matches_statsmodels_on_the_stack_loss():
    data = sm.datasets.stackloss.load()
    want = sm.RLM(data.endog, sm.add_constant(data.exog)).fit(conv="coefs", tol=1e-12, maxiter=500)
    model = tlr.fit_huber(data.exog, data.endog)
    assert_close(torch.cat([model.intercept[None], model.coef]), want.params.to_numpy(), 1e-8)
    assert_close(model.delta, 1.345 * want.scale, 1e-8)


def test_hubers_weights_count_as_repeats():
    X, counts = randn(50, 2), torch.randint(4, (50,))
    y = X.sum(1) + randn(50) ** 3
    want = tlr.fit_huber(X.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    model = tlr.fit_huber(X, y, weights=counts / 8)
    assert_close(torch.cat([model.delta[None], model.coef]), torch.cat([want.delta[None], want.coef]), 1e-8)


def test_huber_passes_through_a_perfect_majority():
    X = randn(2, 41, 2)
    y = X.sum(2) + 1
    y[1, :5] += 50 * randn(5)
    model = tlr.fit_huber(X, y)
    assert_close(model.coef, torch.ones(2, 2), 1e-9)
    assert model.converged.all() and (model.delta < 1e-9).all()


def test_huber_on_so_few_rows_that_a_plane_passes_through_most():
    X, y = randn(100, 5, 2), randn(100, 5)
    y[:, 0] += 1e6
    model = tlr.fit_huber(X, y)
    own = 1.345 / 0.6744897501960817 * model.residuals(X, y).abs().median(1).values
    assert_close(model.delta, own, 1e-6)
    assert ((model.delta == 0) & (model.coef.abs().amax(1) > 1e4)).any()


def test_saved_models_open():
    poisson, huber, multinomial = torch.load(DATA / "losses_format_3.pt")
    assert_close(poisson.predict([[0], [1]], offset=np.log(2)), [4, 12])
    with pytest.raises(ValueError, match="offset"):
        poisson.predict([[0]])
    assert_close(torch.stack([huber.coef[0], huber.intercept, huber.delta]), [4, 2, 10])
    assert multinomial.predict([[0], [1]]).tolist() == ["a", "c"]
    assert_close(multinomial.predict_proba([[0]]), [[0.5, 0.25, 0.25, 0]], 1e-8)


@pytest.mark.parametrize(
    "fit, options, message",
    [
        (tlr.fit_poisson, dict(y=[1.0] * 8 + [-1.0]), "y holds -1 at row 8"),
        (tlr.fit_poisson, dict(offset=[0.0] * 8 + [NAN]), "offset holds nan at row 8"),
        (tlr.fit_poisson, dict(offset=[0.0] * 4), "offset has shape"),
        (tlr.fit_huber, dict(delta=0.0), "delta must be finite and above 0"),
        (tlr.fit_huber, dict(y=torch.ones(9, requires_grad=True)), "without a delta cannot be differentiated"),
    ],
)
def test_bad_input(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit(randn(9, 2), **dict(y=torch.arange(9) % 2) | options)
