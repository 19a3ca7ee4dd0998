"""`linalg.lstsq` beside each of torch's drivers. An error is the worst problem's, against a float64 `gelsd`."""

from functools import partial

import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

CHECKED = 100  # problems of each case whose answers are checked


def problems(shape, dtype, condition):
    """The columns are mixed, so that no scaling of them lowers the condition number."""
    A, B, size = torch.randn(shape, dtype=dtype), torch.randn(*shape[:-1], 1, dtype=dtype), shape[-1]
    if condition > 1:
        rotation = torch.linalg.qr(torch.randn(size, size, dtype=dtype)).Q
        A = A * condition ** -torch.linspace(0, 1, size, dtype=dtype) @ rotation
    some = slice(CHECKED if A.ndim > 2 else None)
    double = torch.promote_types(dtype, torch.float64)
    wanted = torch.linalg.lstsq(A[some].to(double), B[some].to(double), driver="gelsd").solution

    def error(found):
        return float(((found.solution[some] - wanted).norm(dim=-2) / wanted.norm(dim=-2)).max())

    return Job([A, B], error, (A, B))


def case(shape, dtype, floor, rcond=None, condition=1):
    name = f"{f'{shape[0]:,} of ' * (len(shape) > 2)}{shape[-2]}×{shape[-1]}, {str(dtype).removeprefix('torch.')}"
    name += ", with rcond" * bool(rcond) + f", κ = {condition:.0e}".replace("+0", "") * (condition > 1)
    # `gels` ignores `rcond`, and has no rank.
    drivers = ["gelsd"] if condition > 1 else ["gelsy", "gelsd"] + ["gels"] * (rcond is None)
    solvers = {"tlr": tlr.linalg.lstsq} | {f"torch lstsq {d}": partial(torch.linalg.lstsq, driver=d) for d in drivers}
    contenders = {label: lambda data, f=solve: lambda: f(*data, rcond) for label, solve in solvers.items()}
    tolerance = 1e-6 if torch.finfo(dtype).bits == 32 else 1e-13 * condition  # `gelsd` itself is no better
    peer = "torch lstsq gelsd" if condition > 1 else "torch lstsq"
    return Case(
        name, partial(problems, shape, dtype, condition), contenders, tolerance, [Floor(name, "tlr", (peer,), floor)]
    )


CASES = [
    case((30_000, 32, 4), torch.float32, 15),
    case((30_000, 32, 4), torch.float32, 10, rcond=1e-5),
    case((30_000, 32, 4), torch.complex64, 5),
    case((400, 300, 20), torch.float64, 5),
    case((400, 300, 20), torch.complex128, 3),
    case((100, 5), torch.float32, 0.5),
    case((100, 5), torch.float64, 0.5),
    case((5000, 100, 8), torch.float64, 1, condition=1e4),
    case((5000, 100, 8), torch.float64, 1, condition=1e8),
]
