"""`fit_groups` gives each label the fit of its own rows."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, copies, on_each_back_end  # noqa: F401
from tests.reference import DATA, F32, F64, NAN, assert_close, assert_promised, conditioned, exact, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.triangle import Triangle
from torchlinreg.solvers.closed_form import ladder


def table(sizes, features=2, targets=()):
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    return randn(len(groups), features), randn(len(groups), *targets), groups


@pytest.mark.parametrize("options", [{}, dict(intercept=False), dict(ridge=0.5), dict(nan_policy="omit")], ids=str)
@pytest.mark.parametrize("targets", [(), (2,)])
def test_each_group_is_a_fit_of_its_rows(on, options, targets):
    X, y, groups = table([1, 2, 3, 9, 10, 40, 41, 700], 3, targets)
    weights = torch.rand(len(X), dtype=F64) * (torch.rand(len(X)) < 0.9)
    X[weights == 0] = NAN
    if "nan_policy" in options:
        y[torch.rand(y.shape) < 0.05] = NAN
    model = on(tlr.fit_groups)(X, y, 7 * groups - 9, weights=weights, **options)
    assert model.labels.tolist() == list(range(-9, 47, 7))
    scoring = dict(nan_policy=options.get("nan_policy", "raise"))
    for g in range(8):
        rows = groups == g
        alone = tlr.fit(X[rows], y[rows], weights=weights[rows], **options)
        assert_same_fit(model[g], alone)
        assert_close(model.predict(X, 7 * groups - 9)[rows], alone.predict(X[rows]))
        assert_close(model.residuals(X, y, 7 * groups - 9)[rows], model[g].residuals(X[rows], y[rows]))
        for name in "mse", "r2":
            want = getattr(alone, name)(X[rows], y[rows], weights=weights[rows], **scoring)
            assert_close(getattr(model, name)(X, y, 7 * groups - 9, weights=weights, **scoring)[g], want, 1e-8)


@pytest.mark.parametrize("dtype, kappa", [(F32, 1e3), (F64, 1e9)])
def test_the_promises_hold(on, dtype, kappa):
    parts = [conditioned(rows, 4, kappa, dtype) for rows in (11, 12, 90)]
    parts[1][0][:, 3] = 2 * parts[1][0][:, 0]
    groups = torch.tensor([0] * 11 + [1] * 12 + [2] * 90)
    model = on(tlr.fit_groups)(*map(torch.cat, zip(*parts, strict=True)), groups)
    for g, part in enumerate(parts):
        assert_promised(model[g], *part)


@pytest.mark.parametrize("options", [dict(ridge=0.5), dict(intercept=False), dict(nan_policy="omit")], ids=str)
def test_rows_are_summed_where_they_lie(monkeypatch, launched, options):
    """Only the groups that are too short, too long or have a gap in one target are gathered."""
    (X, y, groups), gathered, solve = table([2, 3000, 50, *range(20, 90)], 3, (2,)), [], ladder.solve
    weights = torch.rand(len(X), dtype=F64) * (torch.rand(len(X)) < 0.9)
    X[weights == 0], X[groups > 40, 0] = NAN, X[groups > 40, 0] + 30 * X[groups > 40, 1]  # these need a refinement
    if "nan_policy" in options:
        y[groups == 2, 0], X[(groups == 3).nonzero()[:5], 1] = NAN, NAN
    want = tlr.fit_groups(X, y, groups, weights=weights, **options)
    monkeypatch.setattr("torchlinreg.kernels.cpu.launch.groups.MIN_SCATTERED_ROWS", 1)
    monkeypatch.setattr(ladder, "solve", lambda p, *rest: gathered.append(p.count) or solve(p, *rest))
    assert_same_fit(tlr.fit_groups(X.T.contiguous().T, y, groups, weights=weights, **options), want, 1e-12)
    assert "go_through_rows" in launched and 1 <= sum(gathered) <= 35
    weights[77] = -1
    with pytest.raises(ValueError, match=r"weights holds -1\.0 at row 77"):
        tlr.fit_groups(X, y, groups, weights=weights, **options)


@pytest.mark.parametrize("intercept, offset", [(True, 100), (False, 1)])
def test_the_sums_give_each_group_its_triangle(monkeypatch, intercept, offset):
    monkeypatch.setattr("torchlinreg.kernels.cpu.launch.groups.MIN_SCATTERED_ROWS", 1)
    (X, y, groups), weights = table([30] * 11, 3, (2,)), torch.rand(330, dtype=F64)
    X += offset
    y[groups == 4, 1] = X[groups == 4].sum(1) + 1e-6 * randn(30)  # its residual is lost in the rounding of the sums
    order = groups.argsort().view(11, 30)
    want = kernels.load("portable").triangle(to_problem(X[order], y[order], weights[order], 0.0, intercept)[0])
    got = Triangle(*(torch.empty(t.shape, dtype=t.dtype) for t in want))
    assert kernels.load("cpu").fused_groups(to_problem(X, y, weights, 0.0, intercept)[0], groups, 11, got)
    want.residual[4, 1] = NAN
    for rows in got, want:
        rows.factor.mul_(rows.factor.diagonal(0, 1, 2).sign()[..., None])
        rows.origin.add_(rows.drift)
    for name in "factor", "origin", "weight", "rows", "residual":
        assert_close(getattr(got, name).double(), getattr(want, name).double(), 1e-11)


def test_predictions_far_from_zero():
    X, y, groups = table([30, 30])
    X, y = (X * 1e4 + 1.7e9).float(), (y + X[:, 0] * 50 + 1e4).float()
    residuals = tlr.fit_groups(X, y, groups).residuals(X, y, groups)
    rows = groups == 1
    assert_close(residuals[rows], exact(X[rows], y[rows]).residuals(X[rows], y[rows]), 1e-4)


def test_small_groups_are_not_padded_to_the_largest(monkeypatch, launched):
    X, y, groups = table([1] * 500 + [5] * 500 + list(range(10, 60)) + [60_000])
    padded, solve = [], ladder.solve
    monkeypatch.setattr(ladder, "solve", lambda p, *rest: padded.append(p.count * p.rows) or solve(p, *rest))
    model = tlr.fit_groups(X.T.contiguous().T, y, groups)
    assert sum(padded) < 1.5 * len(X) and len(padded) < 5 and {"count_rows", "place_rows", "pad_groups"} <= launched
    for g in 0, 700, 1020, 1050:
        assert_same_fit(model[g], tlr.fit(X[groups == g], y[groups == g]))


def test_in_small_pieces(small_work_space):
    X, y, groups = table([20] * 30 + [400])
    model = tlr.fit_groups(X, y, groups)
    for g in 0, 29, 30:
        assert_close(
            model.predict(X, groups)[groups == g], tlr.fit(X[groups == g], y[groups == g]).predict(X[groups == g])
        )


DAYS = pd.to_datetime(["2024-03-01", "2023-01-05", "2024-02-29"])
KINDS = {
    "text": ["c", "a", "b"],
    "numpy text": np.array(["c", "a", "b"]),
    "series": pd.Series(["c", "a", "b"]),
    "objects": pd.Series(["c", "a", "b"], dtype=object),
    "categories": pd.Categorical(["c", "a", "b"], ["z", "c", "b", "a"]),
    "ordered": pd.Series(pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"], ordered=True)),
    "nullable": pd.Series([9, -1, 4], dtype="Int64"),
    "huge": np.array([2**63 - 1, -(2**63), 0]),
    "unsigned": np.array([2**64 - 1, 0, 7], np.uint64),
    "floats": torch.tensor([2.5, -1.0, 0.0]),
    "bytes": torch.tensor([200, 0, 7], dtype=torch.uint8),
    "dates": DAYS,
    "days": DAYS.to_numpy().astype("M8[D]"),
    "zoned": pd.Series(DAYS.tz_localize("UTC")),
    "date objects": [day.date() for day in DAYS],
}


@pytest.mark.parametrize("kind", KINDS)
def test_labels_of_every_kind(kind):
    labels = KINDS[kind]
    model = tlr.fit_groups(torch.zeros(3, 1), torch.tensor([2.0, 0.0, 1.0]), labels)
    assert model.intercept.tolist() == [0, 1, 2] and list(model.labels) == [list(labels)[i] for i in (1, 2, 0)]
    assert model.predict(torch.zeros(2, 1), labels[:2]).tolist() == [2, 0]
    assert model.to_frame().loc[model.labels[1], "intercept"] == 1
    for copy in copies(model) if kind not in ("zoned", "date objects") else ():
        assert np.array_equal(copy.labels, model.labels) and copy.predict(torch.zeros(3, 1), labels).tolist() == [
            2,
            0,
            1,
        ]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", None, "b"],
        ["a", NAN, "b"],
        [1.0, NAN, 2.0],
        pd.Categorical(["a", None, "b"]),
        pd.Series([1, pd.NA, 2], dtype="Int64"),
        np.array(["2020", "NaT", "2021"], "M8[D]"),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    ],
    ids=str,
)
def test_a_missing_label_is_named(labels):
    with pytest.raises(ValueError, match="groups has a missing label at row 1"):
        tlr.fit_groups(randn(3, 1), randn(3), labels)


def test_bad_input():
    X, y, groups = table([20, 30])
    model = tlr.fit_groups(X, y, groups)
    for unknown in [0, 5], torch.tensor([0, -1]), np.array([2**63 - 1, 1]), ["0", "1"], [datetime.date(2020, 1, 1)] * 2:
        with pytest.raises(ValueError, match="unknown label"):
            model.predict(X[:2], unknown)
    with pytest.raises(TypeError, match="groups is missing"):
        model.predict(X)
    with pytest.raises(TypeError, match="cannot be sorted"):
        tlr.fit_groups(X[:2], y[:2], ["a", 1])
    with pytest.raises(ValueError, match=r"groups has shape \(49,\)"):
        tlr.fit_groups(X, y, groups[1:])
    with pytest.raises(ValueError, match=r"groups has shape \(49,\)"):
        model.predict(X, groups[1:])
    with pytest.raises(ValueError, match=r"the model of 2 groups would take .* y as \(50, 1000000000000\)"):
        tlr.fit_groups(X, y[:, None].expand(50, 10**12), groups)
    with pytest.raises(ValueError, match="batch dimensions"):
        tlr.fit_groups(X[None], y[None], groups)
    with pytest.raises(ValueError, match="ridge has"):
        tlr.fit_groups(X, y, groups, ridge=[1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="row index of groups"):
        tlr.fit_groups(pd.DataFrame(X), y, pd.Series(groups, index=range(1, 51)))
    with pytest.raises(ValueError, match=r"weights holds -1\.0 at row 33"):
        tlr.fit_groups(X, y, groups, weights=1 - 2.0 * (torch.arange(50) == 33))
    X[41, 1] = NAN
    for call in tlr.fit_groups, model.mse:
        with pytest.raises(ValueError, match="X holds NaN at row 41, column 1"):
            call(X, y, groups)
    spoilt = tlr.fit_groups(X, y, groups, nan_policy="propagate").intercept.isnan()
    assert spoilt.tolist() == [g == groups[41] for g in (0, 1)]


def test_a_ridge_for_each_group_and_target(on):
    X, y, groups = table([50, 4, 12], targets=(2,))
    for ridge in torch.tensor([1.0, 0.0, 30.0]), torch.rand(3, 2) * 20:
        model = on(tlr.fit_groups)(X, y, groups, ridge=ridge)
        for g in range(3):
            assert_same_fit(model[g], tlr.fit(X[groups == g], y[groups == g], ridge=ridge[g]))


def test_no_rows():
    model = tlr.fit_groups(randn(0, 2), randn(0), [])
    assert model.coef.shape == (0, 2) and model.predict(randn(0, 2), []).shape == (0,)
    X, y, groups = table([5, 6])
    assert tlr.fit_groups(X, y, groups).mse(X[groups == 1], y[groups == 1], [1] * 6).isnan().tolist() == [True, False]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by forward mode itself
def test_gradients():
    X, y, groups = table([5, 6, 13])
    inputs = [t.requires_grad_() for t in (X, y, torch.rand(24, dtype=F64) + 0.5, torch.rand(3, dtype=F64) + 0.1)]

    def results(X, y, weights, ridge):
        model = tlr.fit_groups(X, y, groups, weights=weights, ridge=ridge)
        return model.coef, model.intercept, model.predict(X, groups), model.r2(X, y, groups, weights=weights)

    assert torch.autograd.gradcheck(results, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(results, inputs, fast_mode=True)


def test_the_model():
    X, y, groups = table([9, 9, 9], targets=(2,))
    frame, labels = pd.DataFrame(X, columns=["u", "v"]), np.array(["a", "b", "c"])[groups]
    model = tlr.fit_groups(frame, y, labels)
    assert model[[2, 0]].labels.tolist() == ["c", "a"] and model[1].labels == "b" and "['a', 'b', 'c']" in repr(model)
    assert model.to_frame().loc["c", (1, "v")] == model.coef[2, 1, 1]
    rows = labels != "b"
    for copy in copies(model[[2, 0]]):
        assert_close(copy.predict(frame[["v", "u"]][rows], labels[rows]), model.predict(X, labels)[rows])
    with pytest.raises(ValueError, match="'b'"):
        model[[2, 0]].predict(X, labels)


def test_a_saved_model_still_opens():
    model = torch.load(DATA / "group_model_format_1.pt")
    assert_close(model.predict([[2.0], [2.0]], ["b", "a"]), [5.0, 10.0])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian])
@pytest.mark.parametrize("hold", [torch.as_tensor, lambda codes: [f"site {code}" for code in codes]])
def test_the_transforms_of_torch_func(transform, hold):
    X, y, groups = randn(12, 2), randn(12), hold([0, 1] * 6)

    def grouped(X):
        model = tlr.fit_groups(X, y, groups)
        return model.predict(X, groups).sin().sum() + model.mse(X, y, groups).sum()

    def one_by_one(X):
        parts = [(tlr.fit(X[i::2], y[i::2]), X[i::2], y[i::2]) for i in range(2)]
        return sum(model.predict(rows).sin().sum() + model.mse(rows, targets) for model, rows, targets in parts)

    assert_close(transform(grouped)(X), transform(one_by_one)(X))
