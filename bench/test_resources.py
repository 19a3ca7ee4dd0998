"""Start-up time and peak memory, each in a process of its own. Memory is read from Linux's /proc."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

FIRST_FIT = """
import time, torch
X, y = torch.randn({shape}), torch.randn({shape})[..., 0]
start = time.perf_counter()
import torchlinreg as tlr
tlr.fit(X, y)
print(time.perf_counter() - start)
"""

# The CPU seconds of all threads, from after torch's import. Most of them go to compiling.
COMPILING = """
import time, torch
start = time.process_time()
{code}
print(time.process_time() - start)
"""

ALL_WIDTHS = """
import torchlinreg as tlr
numbers = torch.randn(20_000 * 48 * 21)
for width in range(1, 21):
    y, X = numbers[: 20_000 * 48 * (width + 1)].tensor_split([20_000 * 48])
    tlr.fit(X.view(20_000, 48, width), y.view(20_000, 48))
"""

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
FIRST_EXAMPLE = next(code for code in re.findall(r"(?s)```python(.*?)```", README) if "tlr.fit(" in code)

PEAK = """
import torch, torchlinreg as tlr
from torch import rand, randn
from torch.utils._pytree import tree_leaves
def status(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) * 1024
X, y, weights = {data}
tlr.fit(randn(9, 2), randn(9))
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
model = tlr.fit(X, y, weights=weights, solver="{solver}")
print((status("VmHWM") - before - sum(t.untyped_storage().nbytes() for t in tree_leaves(model))) / 1e6)
"""

# The peak with the data, over the data alone. The gradient over the ridge bounds the error of the answer.
DESCENT_PEAK = """
import torch, torchlinreg as tlr
def status(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) * 1024
tlr.fit(torch.randn(99, 300), torch.randn(99), ridge=1.0, solver="gd")
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
X = torch.randn({rows}, {features})
y = X @ torch.randn({features}) + torch.randn({rows})
model = tlr.fit(X, y, ridge={ridge}, solver="gd")
print((status("VmHWM") - before) / X.nbytes)
coef = model.coef.double()
residuals = y - torch.cat([run.double() @ coef for run in X.split(20)])
residuals -= residuals.mean()
gradient = {ridge} * coef - sum(r @ run.double() for r, run in zip(residuals.split(20), X.split(20)))
assert gradient.norm() / {ridge} <= 1e-3 * max(coef.norm(), y.std())
"""

MEMORY = {
    "20,000,000×8": "randn(20_000_000, 8), randn(20_000_000), None",
    "2,000,000 of 16×3": "randn(2_000_000, 16, 3), randn(2_000_000, 16), None",
    "one 1000×20 design for 100,000 problems": "randn(1, 1000, 20), randn(100_000, 1000), None",
    "one 288×97 design, 5,000 sets of weights": "randn(1, 288, 97), randn(5000, 288), rand(5000, 288)",
}


def measure(code, **environment):
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment))


@pytest.mark.parametrize("shape", [(100, 5), (100_000, 32, 8), (1_000_000, 12)], ids=str)
def test_first_fit(record, tmp_path, shape):
    for cache, limit in ("cold", 5), ("warm", 1):
        seconds = measure(FIRST_FIT.format(shape=shape), NUMBA_CACHE_DIR=str(tmp_path))
        case = f"import and first fit of {shape}, {cache} cache"
        record("resources", {"case": case, "value": f"{seconds:.2f}", "limit": limit, "unit": "s"})


@pytest.mark.parametrize(
    "name, code, limit",
    [("the README's first example", FIRST_EXAMPLE, 6), ("large batches of 1 to 20 features", ALL_WIDTHS, 10)],
    ids=["README", "widths"],
)
def test_compiling(record, tmp_path, name, code, limit):
    seconds = measure(COMPILING.format(code=code), NUMBA_CACHE_DIR=str(tmp_path))
    record("resources", {"case": f"{name}, cold cache", "value": f"{seconds:.2f}", "limit": limit, "unit": "CPU s"})


@pytest.mark.parametrize("data", MEMORY)
def test_memory(record, data):
    peak = max(measure(PEAK.format(data=MEMORY[data], solver=solver)) for solver in ("auto", "lstsq", "pinv"))
    record("resources", {"case": f"work space for {data}", "value": f"{peak:.0f}", "limit": 256, "unit": "MB"})


def test_memory_of_windows(record):
    code = PEAK.format(data="randn(3000, 260).double(), randn(3000).double(), None", solver="auto")
    peak = measure(code.replace('fit(X, y, weights=weights, solver="auto")', "fit_rolling(X, y, 2100)"))
    case = "work space for 3,000×260 in windows of 2,100"
    record("resources", {"case": case, "value": f"{peak:.0f}", "limit": 1000, "unit": "MB"})


@pytest.mark.parametrize("rows, features, ridge", [(2000, 200_000, 100.0), (30_000, 30_000, 1000.0)])
def test_memory_of_descent(record, rows, features, ridge):
    ratio = measure(DESCENT_PEAK.format(rows=rows, features=features, ridge=ridge))
    case = f"descent on {rows:,}×{features:,} with a ridge, peak memory"
    record("resources", {"case": case, "value": f"{ratio:.2f}", "limit": 1.3, "unit": "× the data"})
