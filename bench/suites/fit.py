"""`fit` on the CPU. Errors are those of the worst problem's fitted values, relative to the norm of y."""

from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numba
import numpy as np
import torch
from sklearn.datasets import load_sample_image

import torchlinreg as tlr

from ..cases import Case, Floor, Job

F32, F64 = torch.float32, torch.float64
CHECKED = 200  # problems, or targets, of each case whose answers are checked


class Data(NamedTuple):
    X: torch.Tensor  # (B, N, D), or (N, D) for one problem
    y: torch.Tensor  # (B, N, K) or (N, K)
    weights: torch.Tensor | None
    A: torch.Tensor  # X and a column of ones, which the peers get for free


def job(X, y, weights=None, checked=CHECKED, rcond=None):
    """The reference is LAPACK's SVD solver in float64."""
    A = torch.cat([X, torch.ones_like(X[..., :1])], -1)

    def some(tensor):
        return (tensor if tensor.ndim == 3 else tensor[None])[:checked].double()

    root = 1 if weights is None else some(weights[..., None]).sqrt()
    design, targets = some(A) * root, some(y)[..., :CHECKED] * root
    fitted = design @ torch.linalg.lstsq(design, targets, rcond, driver="gelsd").solution
    size = targets.norm(dim=1).clamp(min=1)

    def error(result):
        if isinstance(result, tlr.LinearModel):
            coef = result.coef.reshape(*y.shape[:-2], X.shape[-1], -1)
            result = torch.cat([coef, result.intercept.reshape(*y.shape[:-2], 1, -1)], -2)
        solution = some(torch.as_tensor(np.asarray(result)))[..., :CHECKED]
        return ((design @ solution - fitted).norm(dim=1) / size).max().item()

    return Job([t for t in (X, y, weights) if t is not None], error, Data(X, y, weights, A))


def random_problems(shape, dtype, targets=1, deficient=False):
    X = torch.randn(shape, dtype=dtype)
    if deficient:
        X[..., -1] = X[..., 0] + X[..., 1]
    y = X @ torch.randn(*shape[:-2], shape[-1], targets, dtype=dtype)
    return job(X, y + 1 + 0.1 * torch.randn_like(y), rcond=1e-6)


def photograph():
    image = torch.tensor(load_sample_image("china.jpg")) / 255
    patches = image.unfold(0, 7, 1).unfold(1, 7, 1).reshape(-1, 3, 49).mT
    return job(patches[..., :2].contiguous(), patches[..., 2:].contiguous(), checked=None, rcond=1e-7)


def own_weights(dtype):
    return job(
        torch.randn(1, 288, 97, dtype=dtype), torch.randn(2000, 288, 1, dtype=dtype), torch.rand(2000, 288, dtype=dtype)
    )


def different_scales(dtype):
    X = torch.randn(400, 200, 8, dtype=dtype) @ (torch.eye(8, dtype=dtype) + 0.15 * torch.randn(400, 8, 8, dtype=dtype))
    y = X @ torch.randn(400, 8, 1, dtype=dtype) + 0.1 * torch.randn(400, 200, 1, dtype=dtype)
    return job((X + 1) * 10 ** (4 * torch.rand(400, 1, 8) - 2), y * 10 ** (4 * torch.rand(400, 1, 1) - 2), checked=None)


def ours(solver):
    return lambda d: lambda: tlr.fit(d.X, d.y, weights=d.weights, solver=solver)


def torch_lstsq(driver):
    return lambda d: lambda: torch.linalg.lstsq(d.A, d.y, driver=driver).solution


def normal_cholesky(d):
    def solve():
        left = (d.A if d.weights is None else d.A * d.weights[..., None]).mT
        return torch.cholesky_solve(left @ d.y, torch.linalg.cholesky_ex(left @ d.A).L)

    return solve


def with_numpy(solve):
    return lambda d: partial(solve, d.A.numpy(), d.y.numpy())


def numpy_loop(A, y):
    return np.linalg.lstsq(A, y)[0] if A.ndim == 2 else [np.linalg.lstsq(*pair)[0] for pair in zip(A, y, strict=True)]


@cache
def loop_of_width(width):
    """The normal equations in float64, with a variable for each sum and each entry of the Cholesky factor.

    So all stay in registers, and the loop over the rows vectorises. With small arrays it is six times slower.
    """
    terms = width + 1  # the constant comes last, and then y
    lower = [(i, j) for j in range(terms) for i in range(j, terms + 1)]
    each = [f"g{i}{j} = 0.0" for i, j in lower] + ["for n in range(y.shape[1]):"]
    each += [f"    z{i} = np.float64(X[b, n * {width} + {i}])" for i in range(width)]
    each += [f"    z{width}, z{terms} = 1.0, np.float64(y[b, n])"]
    each += [f"    g{i}{j} += z{i} * z{j}" for i, j in lower]
    for i, j in lower:
        rest = f"g{i}{j}" + "".join(f" - l{i}{k} * l{j}{k}" for k in range(j))
        each += [f"l{j}{j} = 1 / np.sqrt({rest})" if i == j else f"l{i}{j} = ({rest}) * l{j}{j}"]
    for j in reversed(range(terms)):
        rest = f"l{terms}{j}" + "".join(f" - l{k}{j} * c{k}" for k in range(j + 1, terms))
        each += [f"out[b, {j}, 0] = c{j} = ({rest}) * l{j}{j}"]
    lines = ["def solve(X, y):", f"    out = np.empty((len(y), {terms}, 1), y.dtype)", "    for b in prange(len(y)):"]
    names = {"np": np, "prange": numba.prange}
    exec("\n".join([*lines, *(8 * " " + line for line in each), "    return out"]), names)
    return numba.njit(names["solve"], parallel=True, fastmath=True, error_model="numpy")


def numba_loop(d):
    """Each problem's X is flat, so that the compiler knows the distance between its rows."""
    solve = partial(loop_of_width(d.X.shape[-1]), d.X.flatten(1).numpy(), d.y[..., 0].numpy())
    solve()  # compile it
    return solve


def lbfgs(d):
    """On standardised data, for the fewest steps (to 10%) that reach the tolerance of ours."""

    def solve(steps):
        (x_std, x_mean), (y_std, y_mean) = (torch.std_mean(t, 1, keepdim=True) for t in (d.X, d.y))
        Z, t = (d.X - x_mean) / x_std, (d.y - y_mean) / y_std
        w = torch.zeros_like(x_mean.mT, requires_grad=True)
        optimizer = torch.optim.LBFGS([w], 1, steps, 3 * steps, 0, 0, history_size=10, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = (Z @ w - t).square().mean(1).sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        coef = w.detach() * y_std / x_std.mT
        return torch.cat([coef, y_mean - x_mean @ coef], 1)

    steps, error = 5, job(d.X, d.y, checked=None).error
    while error(solve(steps)) > DESCENT_TOLERANCE[d.X.dtype] and steps < 1000:
        steps += 1 + steps // 10
    return partial(solve, steps)


DESCENT_TOLERANCE = {F32: 1e-3, F64: 1e-6}
OURS = {f"tlr {solver}": ours(solver) for solver in ("auto", "lstsq", "pinv", "gd")}
LSTSQ = {f"torch lstsq {driver}": torch_lstsq(driver) for driver in ("gels", "gelsy")}
GELSD = {"torch lstsq gelsd": torch_lstsq("gelsd")}
NORMAL = {
    "normal equations torch cholesky": normal_cholesky,
    "normal equations torch solve": lambda d: lambda: torch.linalg.solve(d.A.mT @ d.A, d.A.mT @ d.y),
    "normal equations numpy": with_numpy(lambda A, y: np.linalg.solve(A.mT @ A, A.mT @ y)),
}
NUMPY = {"numpy lstsq": with_numpy(numpy_loop), "numpy pinv": with_numpy(lambda A, y: np.linalg.pinv(A) @ y)}
TORCH_PINV = {"torch pinv": lambda d: lambda: torch.linalg.pinv(d.A) @ d.y}
AUTO = {"tlr auto": OURS["tlr auto"]}

# The class of D: the floors against lstsq and the normal equations, and its shapes.
SHAPES = {
    "D ≤ 8": (40, 5, [(200_000, 16, 3), (40_000, 64, 6), (2_000_000, 8), (4_000_000, 3)]),
    "D ≤ 32": (12, 3, [(4000, 200, 20), (500_000, 24)]),
    "D ≤ 96": (6, 2, [(400, 400, 72), (200_000, 56)]),
    "D > 96": (4, 0.9, [(64, 1000, 160), (50_000, 300)]),
}
# The rows of a problem and the megabytes of the batch, for each width from 1 to 5.
FEW_FEATURES = (22, 160), (90, 60), (230, 15)
SMALL = [(5000, 32, 4), (2000, 128, 16)]


def named(shape):
    return f"{shape[0]:,} of {shape[1]}×{shape[2]}" if len(shape) == 3 else f"{shape[0]:,}×{shape[1]}"


def cases(dtype):
    def case(name, build, contenders, *floors):
        tolerances = dict.fromkeys(OURS, 2e-6 if dtype is F32 else 1e-12) | {"tlr gd": 3 * DESCENT_TOLERANCE[dtype]}
        return Case(f"{name}, {str(dtype).removeprefix('torch.')}", build, contenders, tolerances, list(floors))

    def floor(label, peers, ratio, ours="tlr auto"):
        return Floor(label, ours, (peers,) if isinstance(peers, str) else peers, ratio)

    for label, (over_lstsq, over_normal, shapes) in SHAPES.items():
        for shape in shapes:
            floors = floor(label, "torch lstsq", over_lstsq), floor(label, "normal equations", over_normal)
            yield case(named(shape), partial(random_problems, shape, dtype), OURS | LSTSQ | NORMAL | NUMPY, *floors)
    for width, (rows, megabytes) in product(range(1, 6), FEW_FEATURES):
        shape = round(megabytes * 10**6 // (rows * (width + 1) * dtype.itemsize), -2), rows, width
        floors = floor("1 ≤ D ≤ 5", "numba loop", 3), floor(f"D = {width}", "numba loop", 1.5)
        yield case(named(shape), partial(random_problems, shape, dtype), AUTO | {"numba loop": numba_loop}, *floors)
    if dtype is F32:
        yield case(
            "photograph", photograph, AUTO | GELSD | LSTSQ | NORMAL, floor("the photograph", "torch lstsq gelsd", 20)
        )
    for shape in SMALL:
        floors = [floor(f'solver="{s}", small problems', "numpy lstsq", 1.5, f"tlr {s}") for s in ("lstsq", "pinv")]
        yield case(named(shape), partial(random_problems, shape, dtype), OURS | NUMPY, *floors)
        build = partial(random_problems, (4 * shape[0], *shape[1:]), dtype, deficient=True)
        name = f"{named((4 * shape[0], *shape[1:]))}, rank-deficient"
        yield case(name, build, AUTO | GELSD, floor("every problem rank-deficient", "torch lstsq gelsd", 3))
    yield case(
        "100×5",
        partial(random_problems, (100, 5), dtype),
        OURS | LSTSQ | NUMPY,
        floor("one 100×5 fit", "torch lstsq", 0.5),
    )
    for shape in (50_000, 100), (2000, 300):
        build, floors = partial(random_problems, shape, dtype, deficient=True), ("torch lstsq gelsd", 1)
        yield case(f"{named(shape)}, rank-deficient", build, AUTO | GELSD, floor("one rank-deficient problem", *floors))
    build, floors = partial(random_problems, (10_000, 1024), dtype, 10), ("normal equations", 0.5)
    yield case("10,000×1,024, 10 targets", build, AUTO | NORMAL, floor("1,024 features", *floors))
    build, contenders = (
        partial(random_problems, (500, 10), dtype, 100_000),
        AUTO | TORCH_PINV | {"numpy pinv": NUMPY["numpy pinv"]},
    )
    yield case("500×10, 100,000 targets", build, contenders, floor("100,000 targets", ("torch pinv", "numpy pinv"), 1))
    contenders = AUTO | {"normal equations torch cholesky": normal_cholesky}
    yield case(
        "288×97, 2,000 sets of weights",
        partial(own_weights, dtype),
        contenders,
        floor("one design, own weights", "normal equations", 3),
    )
    contenders = {"tlr gd": OURS["tlr gd"], "torch LBFGS": lbfgs}
    yield case(
        "400 of 200×8, different scales",
        partial(different_scales, dtype),
        contenders,
        floor("gradient descent", "torch LBFGS", 2, "tlr gd"),
    )


CASES = [*cases(F32), *cases(F64)]
