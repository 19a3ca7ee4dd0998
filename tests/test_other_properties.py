"""Seeded random groups, windows, streams and folds, over all the options at once, against exact answers."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.other_shapes import on_each_back_end  # noqa: F401
from tests.reference import F32, F64, NAN, array, assert_promised, exact
from tests.solvers.test_properties import seeded


class Table(NamedTuple):
    X: torch.Tensor
    y: torch.Tensor  # with two targets
    options: dict
    used: torch.Tensor  # the weights of the last target's rows, after what is omitted
    ridge: float

    def of(self, rows):
        """The arguments of `exact` for the last target."""
        options = dict(weights=self.used[rows], ridge=self.ridge, intercept=self.options["intercept"])
        return dict(X=self.X[rows].nan_to_num(), y=self.y[rows, -1].nan_to_num(), **options)


@st.composite
def tables(draw, most_rows):
    """Small integers times powers of two, so that collinear columns are exactly so in every dtype."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))

    def integers(low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=generator)

    rows, features = int(integers(4, most_rows)), draw(st.sampled_from([1, 2, 3, 5, 9]))
    X = integers(-40, 40, rows, features) + draw(st.sampled_from([0, 1000]))
    design = draw(st.sampled_from(["random", "collinear", "dummy", "step"]))
    if design == "collinear":
        X[:, -1] = X[:, :-1] @ integers(-2, 2, features - 1)
    elif design != "random":
        X[:, 0] = integers(0, 9, rows) == 0 if design == "dummy" else torch.arange(rows) > rows // 2
    dtype, absent = draw(st.sampled_from([F32, F64])), draw(st.sampled_from(["none", "weights", "mask", "omit"]))
    X = (X * 2.0 ** (integers(-3, 3, features) * draw(st.integers(0, 1)))).to(dtype)
    y, used = (integers(-999, 999, rows, 2) / 7).to(dtype), torch.ones(rows, dtype=F64)
    options = dict(intercept=draw(st.booleans()), weights=None, nan_policy="omit" if absent == "omit" else "raise")
    if absent == "omit":
        X[integers(0, 9, rows) == 0, -1] = y[integers(0, 19, rows, 2) == 0] = NAN
        used[X[:, -1].isnan() | y[:, -1].isnan()] = 0
    elif absent != "none":
        used = integers(0, 5, rows).clamp(max=1 if absent == "mask" else 5).double()
        options["weights"], X[used == 0] = used.to(torch.bool if absent == "mask" else dtype), NAN
    layout = draw(st.sampled_from(["plain", "transposed", "sliced"]))
    if layout != "plain":
        X, y = (X.T.contiguous().T, y) if layout == "transposed" else torch.cat([X, y], 1).tensor_split([features], 1)
    return Table(X, y, options, used, draw(st.sampled_from([0.0, 0.0, 0.5])))


def assert_fits(model, table, rows):
    """The last target of an unbatched model is the promised fit of these rows."""
    assert model.n_rows[-1] == table.used[rows].count_nonzero()
    if model.n_rows[-1]:
        last = SimpleNamespace(coef=model.coef[:, -1], intercept=model.intercept[-1], rank=model.rank[-1])
        assert_promised(last, **table.of(rows))
    else:
        assert model.intercept[-1].isnan() and model.rank[-1] == 0


def assert_scores(scores, residuals, table, rows):
    """The last target's mse and r2, from its residuals in these rows."""
    rows = rows & (table.used != 0)
    weights, y, residuals = table.used[rows], table.y[rows, -1].double(), residuals[rows, -1].double()
    error, mean = weights @ residuals.square(), weights @ y / weights.sum()
    tolerance = 1e-5 if table.X.dtype == F32 else 1e-11
    np.testing.assert_allclose(scores[0][-1], error / weights.sum(), rtol=tolerance, atol=1e-25)
    if len(y.unique()) > 1:
        np.testing.assert_allclose(scores[1][-1], 1 - error / (weights @ (y - mean).square()), tolerance, tolerance)


@seeded
@given(table=tables(120), data=st.data())
def test_a_window(on, table, data):
    (X, y, options, _, ridge), rows = table, len(table.X)
    window, lag = data.draw(st.none() | st.integers(1, rows + 1)), data.draw(st.integers(0, 2))
    model = on(tlr.fit_rolling)(X, y, window, min_rows=1, ridge=ridge, **options)
    for t in data.draw(st.integers(0, rows - 1)), rows - 1:
        assert_fits(model[t], table, slice(max(0, t + 1 - (window or rows)), t + 1))
    residuals, scoring = model.residuals(X, y, lag), dict(weights=options["weights"], nan_policy=options["nan_policy"])
    torch.testing.assert_close(residuals[-1], model[-1 - lag].residuals(X[-1:], y[-1:])[0], equal_nan=True)
    scores = model.mse(X, y, lag, **scoring), model.r2(X, y, lag, **scoring)
    assert_scores(scores, residuals, table, ~residuals[:, -1].isnan())


@seeded
@given(table=tables(120), count=st.integers(1, 12), sort=st.booleans(), step=st.sampled_from([1, -3, 10**9]))
def test_a_group(on, table, count, sort, step):
    (X, y, options, _, ridge), generator = table, torch.Generator().manual_seed(count)
    groups = (count ** torch.rand(len(X), generator=generator)).long()
    groups = step * (groups.sort().values if sort else groups)
    model = on(tlr.fit_groups)(X, y, groups, ridge=ridge, **options)
    residuals, scoring = (
        model.residuals(X, y, groups),
        dict(weights=options["weights"], nan_policy=options["nan_policy"]),
    )
    for g in 0, -1:
        rows = groups == model.labels[g]
        assert_fits(model[g], table, rows)
        torch.testing.assert_close(residuals[rows], model[g].residuals(X[rows], y[rows]), equal_nan=True)
        assert_scores(
            (model.mse(X, y, groups, **scoring)[g], model.r2(X, y, groups, **scoring)[g]), residuals, table, rows
        )


@seeded
@given(table=tables(200), cuts=st.lists(st.integers(0, 200), max_size=6), saved=st.lists(st.booleans(), min_size=7))
def test_a_stream(on, table, cuts, saved):
    def streamed(X, y, weights):
        settings = dict(intercept=table.options["intercept"], nan_policy=table.options["nan_policy"])
        accumulator = tlr.Accumulator(**settings)
        for rows, save in zip(torch.arange(len(X), device=X.device).tensor_split(sorted(cuts)), saved, strict=False):
            accumulator.update(X[rows], y[rows], None if weights is None else weights[rows])
            if save:
                accumulator = tlr.Accumulator(**settings).merge(
                    tlr.Accumulator().load_state_dict(accumulator.state_dict())
                )
        return accumulator.fit(table.ridge)

    assert_fits(on(streamed)(table.X, table.y, table.options["weights"]), table, slice(None))


@seeded
@given(table=tables(14), kind=st.sampled_from([None, 2, 3, "labels"]), others=st.integers(0, 9))
def test_the_folds(on, table, kind, others):
    (X, y, options, used, ridge), rows = table, torch.arange(len(table.X))
    labels = (
        rows % 3
        if kind == "labels"
        else torch.cat([0 * run + i for i, run in enumerate(rows.tensor_split(kind or len(X)))])
    )
    assume(len(labels[used != 0].unique()) > 1)
    ridges = [*range(1, 1 + others), ridge]
    model = on(tlr.ridge_cv)(X, y, ridges, folds=labels if kind == "labels" else kind, **options)
    total = 0.0
    for fold in labels[used != 0].unique():
        held = (labels == fold) & (used != 0)
        total += array(used[held]) @ exact(**table.of(labels != fold)).residuals(X[held], y[held, -1]) ** 2
    np.testing.assert_allclose(model.cv_mse[-1, -1], total / used.sum(), rtol=1e-6 if X.dtype == F32 else 1e-7)
    assert model.cv_mse[ridges.index(model.ridge[-1]), -1] <= model.cv_mse[:, -1].min() * (1 + 1e-6)
    assert_fits(model, table._replace(ridge=model.ridge[-1].item()), slice(None))
