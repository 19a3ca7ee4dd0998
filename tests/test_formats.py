"""What format 3 added still opens with `torch.load`'s defaults, and older summaries get the new members.

Until format 3 is released, `python -m tests.test_formats` writes its file again.
"""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import torchlinreg as tlr
from tests.reference import DATA, F64, NAN, assert_close

FILE = DATA / "additions_format_3.pt"
STEPS = torch.arange(24, dtype=F64)
X = pd.DataFrame({"a": STEPS.sin(), "b": STEPS**2 % 7}, pd.date_range("2020", periods=24))
Y = pd.DataFrame({"u": STEPS % 5, "v": STEPS**3 % 11}, X.index)
KEYS = pd.DataFrame({"firm": list("xy") * 12, "year": [1] * 12 + [2] * 12}, X.index)


def accumulator(y=Y, weights=None, **settings):
    return tlr.Accumulator(**settings).update(X, y, weights)


MAKERS = {
    "summary of groups": lambda: tlr.summarize_groups(X, Y, KEYS, cov="HC1"),
    "summary of windows": lambda: tlr.summarize_rolling(X, Y.u, 6, groups=KEYS.firm),
    "summary with a ridge": lambda: tlr.summarize(X, Y, ridge=2.0, frequencies=STEPS % 3),
    "summary of counts": lambda: tlr.summarize(X, Y.u, family="poisson", offset=STEPS / 24),
    "summary of chances": lambda: tlr.summarize(X, Y.u > 2, family="logistic"),
    "stream with uneven weights": lambda: accumulator(weights=1e14 ** (STEPS % 2)),
    "stream with a gap": lambda: accumulator(Y.replace(4.0, NAN), nan_policy="omit", intercept=False),
    "stream of large integers": lambda: tlr.Accumulator().update(STEPS.long()[:, None] + 2**60, Y.u),
    "decayed stream": lambda: accumulator().decay(0.5),
    "groups": lambda: tlr.fit_groups(X, Y, KEYS),
    "windows": lambda: tlr.fit_rolling(X, Y.u, groups=KEYS.firm, times=X.index, span="12D", halflife="5D"),
    "lasso_cv": lambda: tlr.lasso_cv(X, Y, 5, folds=3),
    "ridge_cv": lambda: tlr.ridge_cv(X, Y, [0.1, 10.0]),
}


def results(name, stored):
    """Frames and tensors that between them need all that is stored."""
    if name == "decayed stream":
        with pytest.raises(ValueError, match="have decayed"):
            stored.summarize()
        return [stored.fit(1.0).to_frame()]
    stored = stored.summarize() if name.startswith("stream") else stored
    if name.endswith("_cv"):
        return [stored.to_frame(), stored.cv_mse, getattr(stored, name.replace("_cv", "s"))]
    more = [stored.predict(X, lag=1), stored.latest().to_frame()] if name == "windows" else []
    if isinstance(stored, tlr.Summary):
        more = [stored.cov_params(), stored.aic, stored.fvalue, stored.r2]
    return [stored.to_frame(), *more]


@pytest.mark.parametrize("name", MAKERS)
def test_what_format_3_added(name):
    for got, want in zip(results(name, torch.load(FILE)[name]), results(name, MAKERS[name]()), strict=True):
        assert_close(got, want, 1e-7)
        assert np.isfinite(np.asarray(want)).any() or name in ("summary of counts", "summary of chances")
        assert torch.is_tensor(want) or got.index.names == want.index.names


DAYS = X.index.rename("day")
INDEXES = [
    DAYS, DAYS.tz_localize("Asia/Tokyo") + pd.Timedelta("1ms"), DAYS.to_period(), DAYS - DAYS[0], pd.RangeIndex(24),
    pd.MultiIndex.from_arrays([KEYS.firm.astype("category"), DAYS.tz_localize("UTC")]),
]  # fmt: skip


@pytest.mark.parametrize("index", [*INDEXES, pd.interval_range(0, 24)], ids=lambda index: str(index.dtype))
def test_a_stored_rolling_model_keeps_its_index(index, tmp_path):
    frame = X.set_axis(index)
    model = tlr.fit_rolling(frame, Y.u.to_numpy(), 6)
    torch.save(model, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt")
    assert_close(loaded.predict(frame), model.predict(frame))
    if not isinstance(index, pd.IntervalIndex):  # whose labels come back as text
        pd.testing.assert_frame_equal(loaded.to_frame(), model.to_frame(), check_freq=False)


def test_older_summaries_have_the_new_members_but_no_likelihood():
    rows = [[0], [1], [2], [3]]
    first, want = torch.load(DATA / "summary_format_1.pt"), tlr.summarize(rows, [1, 3, 4, 8], cov="HC1")
    assert_close(first.cov_params(), want.cov_params())
    assert_close(first.f_test("x0", 2).pvalue, want.f_test("x0", 2).pvalue)
    assert_close(first.predict(rows).conf_int(observation=True), want.predict(rows).conf_int(observation=True))
    second = torch.load(DATA / "labelled_format_2.pt")["summary"]
    assert_close(second["u"].t_test(["a", "b"]).effect, [1, 2], 1e-6)  # u = a + 2b
    for old in first, second, second["u"], copy.copy(second):
        with pytest.raises(ValueError, match="saved in an older format"):
            _ = old.aic


if __name__ == "__main__":
    torch.save({name: make() for name, make in MAKERS.items()}, FILE)
