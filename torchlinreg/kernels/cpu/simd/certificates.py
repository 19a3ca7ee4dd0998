"""The tests of `tolerances`, as the stages can call them on vectors."""

from ....problem import tolerances
from .compiler import helper

judge_design = helper(tolerances.judge_design)
judge_error = helper(tolerances.judge_error)
judge_step = helper(tolerances.judge_step)
judge_residual = helper(tolerances.judge_residual)
judge_rows = helper(tolerances.judge_rows)
judge_cancellation = helper(tolerances.judge_cancellation)
