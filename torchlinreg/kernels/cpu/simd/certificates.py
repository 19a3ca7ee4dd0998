"""The tests of `tolerances`, as the stages can call them on vectors."""

from numba.extending import register_jitable

from ....problem import tolerances

judge_design = register_jitable(tolerances.judge_design)
judge_error = register_jitable(tolerances.judge_error)
judge_step = register_jitable(tolerances.judge_step)
judge_residual = register_jitable(tolerances.judge_residual)
judge_rows = register_jitable(tolerances.judge_rows)
judge_cancellation = register_jitable(tolerances.judge_cancellation)
