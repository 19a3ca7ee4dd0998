"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from numba import config

from ...runtime.transforms import never_compiled

__all__ = ["fused_fit", "moments", "residual_products"]

# With the compiler switched off it has none of these, so `kernels.load` gives it the portable ones.
COMPILES = not config.DISABLE_JIT
if COMPILES:
    from .launch.normal_equations import fused_fit
    from .launch.tall import moments, residual_products

    globals().update({name: never_compiled(globals()[name]) for name in __all__})
