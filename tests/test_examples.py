"""The examples, the docstrings and the Python in the docs all run."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest

import torchlinreg as tlr

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    monkeypatch.setenv("MPLBACKEND", "agg")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_photograph(monkeypatch, capsys, tmp_path):
    printed = run_example("photograph.py", monkeypatch, capsys, str(tmp_path / "fits.png"))
    assert re.search(r"torchlinreg.fit +[\d.]+ ms +0\n", printed) and "266,914" in printed
    assert (tmp_path / "fits.png").stat().st_size > 10_000


def test_unmixing(monkeypatch, capsys):
    unbounded, non_negative = map(int, re.findall(r"(\d+)%", run_example("unmixing.py", monkeypatch, capsys)))
    assert non_negative > unbounded + 10


def test_the_diabetes_data(monkeypatch, capsys):
    assert run_example("diabetes.py", monkeypatch, capsys).count("MSE 2859.6963") == 5


def test_the_panel(monkeypatch, capsys):
    import statsmodels.api as sm

    last_years = sm.datasets.grunfeld.load_pandas().data.query("firm == 'IBM' and year > 1944")
    want = sm.OLS(last_years.invest, sm.add_constant(last_years[["value", "capital"]])).fit()
    numbers = " +".join(f"{number:.3f}" for number in (*want.params.iloc[1:], *want.tvalues.iloc[1:]))
    assert re.search(f"1954 +{numbers}", run_example("panel.py", monkeypatch, capsys))


def test_the_linear_probe_ranks_the_features(monkeypatch, capsys):
    printed = run_example("linear_probe.py", monkeypatch, capsys)
    sums, pixels, convolutions = map(float, re.findall(r"test error ([\d.]+)", printed))
    assert convolutions < pixels < 0.05 < sums


@pytest.mark.parametrize("name", ["scale_and_shift.py", "ridge_head.py"])
def test_the_training_examples_learn(name, monkeypatch, capsys):
    before, *_, after = map(float, re.findall(r"held-out error ([\d.]+)", run_example(name, monkeypatch, capsys)))
    assert after < before / 2


PUBLIC = [*(getattr(tlr, name) for name in tlr.__all__), tlr.linalg.lstsq]


@pytest.mark.parametrize("item", [item for item in PUBLIC if ">>>" in item.__doc__], ids=lambda item: item.__name__)
def test_docstrings(item):
    test = doctest.DocTestParser().get_doctest(item.__doc__, {}, item.__name__, None, None)
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs(page, monkeypatch, tmp_path):
    """A page's blocks run in order. A line `expression  # -> text` must print as that text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")

    def check(value, text):
        assert repr(value) == text

    names = {"check": check}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(re.sub(r"(?m)^(\S.*?)  # -> (.*)$", lambda m: f"check(({m[1]}), {m[2]!r})", block), names)
