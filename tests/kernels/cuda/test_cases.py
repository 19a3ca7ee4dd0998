"""The cases of the CPU kernels that are small enough for Triton's interpreter, through the whole ladder.

On a GPU the `fit` fixture gives the kernels all the cases, so these are not repeated there.
"""

import pytest
import torch

import torchlinreg as tlr
from tests.solvers import test_accuracy as accuracy
from tests.solvers import test_missing as missing
from tests.solvers import test_rank as rank

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these cases")


@pytest.fixture(params=["lanes", "tiles"])
def fit(request, triton_launched, monkeypatch):
    """The cases have few columns, so each runs once more with the kernel for many."""
    from torchlinreg.kernels.cuda import shapes

    if request.param == "tiles":
        monkeypatch.setattr(shapes, "MAX_LANE_SUMS", 0)
    yield tlr.fit
    assert f"fit_{request.param}" in triton_launched


@pytest.fixture
def solver():
    return "auto"


def case(test, **chosen):
    """`test` with other values for some of its parameters, whose names are joined by "__"."""
    marks = {mark.args[0].replace(", ", "__"): mark.args[1] for mark in getattr(test, "pytestmark", [])} | chosen

    def run(request, arguments):
        fixtures = set(test.__code__.co_varnames[: test.__code__.co_argcount]) - set(arguments)
        test(**arguments, **{name: request.getfixturevalue(name) for name in fixtures})

    combinations = [{}]
    for key, values in marks.items():
        names = key.split("__")
        rows = [dict(zip(names, value if len(names) > 1 else [value], strict=True)) for value in values]
        combinations = [done | row for done in combinations for row in rows]
    return pytest.mark.usefixtures("fit")(pytest.mark.parametrize("arguments", combinations, ids=str)(run))


TALL = [(21, 2)]  # wide problems have no Triton kernel
test_every_condition_number = case(accuracy.test_every_condition_number)
test_weights_and_ridges = case(accuracy.test_weights_and_ridges, rows__features=[(30, 4), (5, 4)])
test_weights_act_like_repeated_rows = case(accuracy.test_weights_act_like_repeated_rows)
test_data_far_from_zero = case(accuracy.test_data_far_from_zero)
test_an_outlier_in_the_first_row = case(accuracy.test_an_outlier_in_the_first_row, size=[1e9])
test_one_dominant_weight = case(accuracy.test_one_dominant_weight, row=[17])
test_squares_out_of_range = case(accuracy.test_squares_that_leave_the_range_of_float64, y_unit=[1])
test_extreme_targets_and_weights = case(accuracy.test_extreme_targets_and_weights, unit=[1e-300, 1e300])
test_extreme_ridges = case(accuracy.test_extreme_ridges, rows__features=[(20, 3)])
test_a_constant_target = case(accuracy.test_a_constant_target_needs_no_second_rung)
test_a_row_of_weight_zero = case(missing.test_a_row_of_weight_zero_may_hold_anything, rows__features=TALL)
test_only_the_last_rows_have_weight = case(missing.test_only_the_last_rows_have_weight, rows=[300])
test_omit_goes_target_by_target = case(missing.test_omit_goes_target_by_target, rows__features=TALL)
test_omit_with_a_shared_design = case(missing.test_omit_with_a_shared_design)
test_propagate = case(missing.test_propagate_spoils_one_problem_or_one_target, rows__features=TALL)
test_a_bad_weight = case(missing.test_a_bad_weight_always_raises, rows__features=TALL, policy=["omit"])
test_no_usable_row = case(missing.test_no_usable_row, solver=["auto"], rows=[5])
test_every_rank_in_one_batch = case(rank.test_every_rank_in_one_batch, rows__features=[(25, 6)], intercept=[True])
test_a_rounded_total = case(rank.test_a_rounded_total_leaves_a_small_column_alone, size=[1e8])
test_dummies_beside_an_intercept = case(rank.test_dummies_beside_an_intercept, rows=[30])
test_the_rank_follows_the_dtype_of_X = case(rank.test_the_rank_follows_the_dtype_of_X_alone)
test_a_column_that_varies_by_rounding = case(rank.test_a_column_that_varies_only_by_rounding_is_constant)
test_masks_that_leave_few_rows = case(rank.test_masks_that_leave_few_rows)
test_cholesky_alone_gives_up_by_name = case(rank.test_cholesky_alone_gives_up_by_name)
