"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from numba import config

from ...runtime.transforms import never_compiled

__all__ = [
    "active_set", "evaluate", "fit_windows", "fused_fit", "fused_groups", "fused_triangle", "gather", "held_out_errors",
    "least_norm", "matmul", "moments", "pocket_steps", "project", "residual_products", "reweight", "rough_gram",
    "row_gradients", "solve_gram", "sum_scores", "take", "triangle",
]  # fmt: skip

# With the compiler switched off it has none of these, so `kernels.load` gives it the portable ones.
if not config.DISABLE_JIT:
    from .launch.active_set import active_set
    from .launch.classifiers import pocket_steps
    from .launch.evaluation import evaluate
    from .launch.groups import fused_groups, gather, take
    from .launch.held_out import held_out_errors
    from .launch.inverse import solve_gram
    from .launch.matmul import matmul
    from .launch.normal_equations import fused_fit
    from .launch.orthogonal import least_norm, triangle
    from .launch.projection import project
    from .launch.residuals import residual_products
    from .launch.reweighting import reweight
    from .launch.rough_gram import rough_gram
    from .launch.rows import row_gradients, sum_scores
    from .launch.tall import moments
    from .launch.triangle import fused_triangle
    from .launch.windows import fit_windows

    globals().update({name: never_compiled(globals()[name]) for name in __all__})
