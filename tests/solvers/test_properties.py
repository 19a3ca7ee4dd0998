"""Seeded random problems over all the options at once."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.reference import F32, F64, NAN, assert_close, assert_promised

seeded = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def problems(draw):
    """Small integers times powers of two, so that collinear columns are exactly so in every dtype."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))

    def integers(low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=generator)

    batch, rows, features = (
        draw(st.sampled_from([1, 3, 9])),
        draw(st.integers(2, 40)),
        draw(st.sampled_from([1, 2, 3, 7])),
    )
    X = integers(-40, 40, batch, rows, features) + draw(st.sampled_from([0, 1000]))
    if draw(st.booleans()):
        X[..., -1] = X[..., : features - 1] @ integers(-2, 2, features - 1)
    X = X * 2.0 ** (integers(-3, 3, batch, 1, features) * draw(st.integers(0, 1)))
    dtype = draw(st.sampled_from([F32, F64]))
    options = dict(
        weights=draw(st.sampled_from([None, integers(0, 3, batch, rows).index_fill(1, torch.tensor(0), 1)])),
        ridge=draw(st.sampled_from([0.0, 0.0, 0.5])),
        intercept=draw(st.booleans()),
    )
    return X.to(dtype), (integers(-999, 999, batch, rows) / 7).to(dtype), options


def of_problem(options, i):
    return options | dict(weights=None if options["weights"] is None else options["weights"][i])


@seeded
@given(problem=problems())
def test_every_solver_keeps_the_promises(fit, solver, problem):
    X, y, options = problem
    assert_promised(fit(X, y, solver=solver, **options)[-1], X[-1], y[-1], **of_problem(options, -1))


@seeded
@given(problem=problems())
def test_a_batch_equals_its_problems_one_by_one(fit, problem):
    X, y, options = problem
    model, alone = fit(X, y, **options)[0], fit(X[0], y[0], **of_problem(options, 0))
    assert model.rank == alone.rank
    assert_close(model.coef, alone.coef, 1e-5 if X.dtype == F32 else 1e-9)


@seeded
@given(problem=problems())
def test_permuting_scaling_shifting_and_padding(fit, problem):
    X, y, options = problem
    model, (batch, rows, _) = fit(X, y, **options), X.shape
    weights = torch.ones(batch, rows) if options["weights"] is None else options["weights"]
    moved = 4 * X.flip(1, 2) + 64 * options["intercept"]
    padded = (
        torch.cat([t, torch.full_like(t[:, :2], fill)], 1)
        for t, fill in ((moved, NAN), (-2 * y.flip(1), 0), (weights.flip(1), 1))
    )
    options = dict(
        zip(("X", "y", "weights"), padded, strict=True), ridge=16 * options["ridge"], intercept=options["intercept"]
    )
    other = fit(options.pop("X"), options.pop("y"), nan_policy="omit", **options)
    assert torch.equal(other.rank, model.rank) and torch.equal(other.n_rows, model.n_rows)
    assert_close(-2 * other.coef.flip(1), model.coef, 1e-5 if X.dtype == F32 else 1e-9)
