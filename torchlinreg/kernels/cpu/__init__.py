"""The CPU back end: Numba kernels on vectors of float64 lanes."""

from numba import config

from ...transforms import never_compiled

__all__ = [
    "add_rows", "factor_pools", "fused_cholesky", "fused_dual", "fused_evaluate", "fused_gradients", "fused_inverse",
    "fused_logistic", "fused_orthogonal", "fused_summary", "fused_triangles", "fused_validation", "fused_windows",
    "held_out_errors", "least_norm", "moments", "multiply_targets", "pad_groups", "plan_evaluation", "plan_fit",
    "plan_loss", "plan_pairs", "plan_pooling", "pocket_steps", "project", "residual_products", "row_gradients",
    "sort_rows", "triangle",
]  # fmt: skip

# With the compiler switched off it has none of these, so `kernels.load` gives it the portable ones.
if not config.DISABLE_JIT:
    from .launch.derivatives import fused_gradients, fused_inverse, row_gradients
    from .launch.evaluation import fused_evaluate, plan_evaluation
    from .launch.folds import fused_validation
    from .launch.groups import pad_groups, sort_rows
    from .launch.normal_equations import fused_cholesky, fused_dual, plan_fit
    from .launch.orthogonal import fused_orthogonal, least_norm, triangle
    from .launch.pairs import plan_pairs
    from .launch.projection import project
    from .launch.statistics import fused_logistic, fused_summary, plan_loss, pocket_steps
    from .launch.streams import add_rows, factor_pools, fused_triangles, plan_pooling
    from .launch.strips import held_out_errors, multiply_targets
    from .launch.tall import moments, residual_products
    from .launch.windows import fused_windows

    globals().update({name: never_compiled(globals()[name]) for name in __all__})
