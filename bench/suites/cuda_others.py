"""On a GPU: training steps, the other solvers, low rank, and data that stays on the host."""

from functools import partial

import torchlinreg as tlr

from . import training
from .cuda import BACK_ENDS, DEVICE, SMALL, TOLERANCE, case, sized
from .fit import numpy_loop, ours

NUMPY = {"numpy lstsq": lambda d: partial(numpy_loop, d.A.cpu().numpy(), d.y.cpu().numpy())}
ROUTES = {f"tlr {solver}": ours(solver) for solver in ("auto", "lstsq", "pinv", "gd")} | {
    "tlr from the host": lambda d: partial(tlr.fit, d.X.cpu(), d.y.cpu(), device=DEVICE)
}

CASES = [
    *training.cases(DEVICE),
    case(sized(SMALL, 256, 16), ROUTES | NUMPY, tolerance=dict.fromkeys(ROUTES, TOLERANCE) | {"tlr gd": 3e-3}),
    case(sized(SMALL, 128, 8), BACK_ENDS | NUMPY, deficient=True),
]
