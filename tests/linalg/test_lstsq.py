"""`linalg.lstsq` against torch's `gelsd`."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchlinreg as tlr
from torchlinreg.linalg import complex_data, lstsq

F32, F64, C64, C128 = torch.float32, torch.float64, torch.complex64, torch.complex128
REAL_AND_COMPLEX = pytest.mark.parametrize("dtype", [F64, C128], ids=["real", "complex"])


def gelsd(A, B, rcond=None):
    return torch.linalg.lstsq(A, B, rcond, driver="gelsd")


def random(*shapes, dtype=F64):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def of_spectrum(rows, columns, values, dtype=F64):
    left, right = (torch.linalg.qr(t).Q for t in random((rows, len(values)), (columns, len(values)), dtype=dtype))
    return left @ torch.tensor(values, dtype=dtype).diag() @ right.mH


def on(device, A, B, *arguments, **options):
    return tuple(field.cpu() for field in lstsq(A.to(device), B.to(device), *arguments, **options))


SHAPES = [
    ((9, 4), (9,)), ((9, 4), (9, 3)), ((4, 4), (4, 2)), ((3, 8), (3,)), ((2, 3, 8), (2, 3, 2)), ((5, 5, 2), (5, 5)),
    ((3, 1, 9, 2), (1, 2, 9, 1)), ((1, 9, 2), (6, 9, 2)), ((0, 4), (0, 1)), ((3, 0, 2), (3, 0)), ((5, 0), (5, 2)),
    ((0, 5, 2), (0, 5, 1)),
]  # fmt: skip


@REAL_AND_COMPLEX
@pytest.mark.parametrize("rcond", [None, 1e-12])
def test_every_field_is_torchs(device, dtype, rcond):
    for shapes in SHAPES:
        A, B = random(*shapes, dtype=dtype)
        assert_close(on(device, A, B, rcond, driver="gelsd"), tuple(gelsd(A, B)), msg=lambda m, s=shapes: f"{s}: {m}")


@pytest.mark.parametrize("dtype", [F32, C64])
@pytest.mark.parametrize("driver", [None, "gels", "gelsy", "GELSD", "gelss"])
def test_the_driver_chooses_the_fields(dtype, driver):
    A, B = random((2, 30, 3), (2, 30), dtype=dtype)
    found, wanted = lstsq(A, B, driver=driver), torch.linalg.lstsq(A, B, driver=driver)
    assert type(found) is type(wanted) and found.rank.tolist() == [3, 3]
    assert_close(found[:2] + found[3:], wanted[:2] + wanted[3:])


@REAL_AND_COMPLEX
@pytest.mark.parametrize("shape", [(14, 5), (5, 14)])
def test_low_rank_has_the_least_norm_and_residuals(device, dtype, shape):
    A = torch.stack([of_spectrum(*shape, values, dtype) for values in ([3, 1], [0], [5, 4, 3, 2, 1], [1e-80] * 3)])
    (B,) = random((4, shape[0], 2), dtype=dtype)
    solution, residuals, rank, _ = on(device, A, B, driver="gels")
    assert rank.tolist() == [2, 0, 5, 3]
    assert_close(solution, torch.linalg.pinv(A, rtol=1e-12) @ B, rtol=1e-9, atol=0)
    assert_close(
        residuals, (A @ solution - B).abs().square().sum(1) if shape[0] > shape[1] else torch.empty(0).double()
    )


@REAL_AND_COMPLEX
@pytest.mark.parametrize("shape", [(14, 5), (5, 14)])
@pytest.mark.parametrize("rcond", [0.6, 0.05, 1e-5, 1e-10, 0])
def test_rcond_truncates_each_problem_as_gelsd_does(device, dtype, shape, rcond):
    spectra = [8, 8, 1, 1e-3, 1e-6], [2, 1.9, 1.8, 1.7, 1.6], [1e100, 1e99, 1e99, 1e96, 1e96], [0] * 5
    A, (B,) = torch.stack([of_spectrum(*shape, s, dtype) for s in spectra]), random((4, shape[0], 2), dtype=dtype)
    (solution, _, rank, _), wanted = on(device, A, B, rcond), gelsd(A, B, rcond or -1)
    assert rank.tolist() == wanted.rank.tolist()
    assert ((solution - wanted.solution).norm(dim=1) <= 1e-8 * wanted.solution.norm(dim=1)).all()


def test_rcond_may_keep_what_a_fit_would_cut_and_the_reverse():
    x, noise, B = torch.randn(3, 50)
    near, tiny = torch.stack([x, x + 1e-7 * noise], 1), torch.stack([x, 1e-12 * noise], 1)
    assert [int(lstsq(near, B, rcond).rank) for rcond in (None, -1, 1e-12, 1)] == [1, 1, 2, 0]
    assert_close(lstsq(near, B, 1e-12).solution, gelsd(near.double(), B.double()).solution.float())
    assert [int(lstsq(tiny, B, rcond).rank) for rcond in (None, 1e-9, 1e-15)] == [2, 1, 2]
    assert_close(lstsq(tiny, B, 1e-15).solution, lstsq(tiny, B).solution)


@pytest.mark.parametrize("shape", [(40, 20, 3), (40, 3, 20)])
def test_an_rcond_that_cuts_nothing_takes_no_svd(monkeypatch, shape):
    A, B = random(shape, shape[:2], dtype=F32)
    monkeypatch.setattr(torch.linalg, "svd", None)
    assert_close(lstsq(A, B, 1e-4).solution, lstsq(A, B).solution, rtol=0, atol=0)


@REAL_AND_COMPLEX
@pytest.mark.parametrize("rcond", [None, 0.3])
@pytest.mark.parametrize("shape", [(8, 3), (3, 8)])
def test_what_is_not_finite_spoils_only_its_own_results_and_no_gradient(dtype, rcond, shape):
    A = torch.stack([of_spectrum(*shape, [2, 1, 0.2], dtype) for _ in range(4)])
    (B,) = random((4, shape[0], 2), dtype=dtype)
    wanted = gelsd(A, B, rcond)
    A[0, 1, 1], B[1, 2, 0], B[2] = torch.inf, torch.nan, -torch.inf
    for needs_grad in False, True:
        solution, _, rank, values = lstsq(
            A.requires_grad_(needs_grad), B.requires_grad_(needs_grad), rcond, driver="gelsd"
        )
        assert solution.isnan().all(1).tolist() == [[True, True], [True, False], [True, True], [False, False]]
        assert_close(solution[~solution.isnan()], wanted.solution[~solution.isnan()])
        assert rank.tolist() == [0, *wanted.rank[1:].tolist()] and values[0].isnan().all()
    assert all(d.isfinite().all() and d[3].any() for d in torch.autograd.grad(solution.real.nansum(), (A, B)))


def test_the_rank_needs_no_targets():
    assert lstsq(*random((2, 6, 3), (2, 6, 0))).rank.tolist() == [3, 3]
    assert lstsq(*random((1, 6, 3), (0, 6, 2))).rank.tolist() == [3]


@pytest.mark.parametrize("b", [(7, 9, 2), (1, 9, 2)])
def test_a_complex_batch_goes_in_pieces(monkeypatch, b):
    (A, B), pieces, whole = random((7, 3, 9), b, dtype=C128), [], complex_data._solve_whole
    monkeypatch.setattr(complex_data, "work_space_of", lambda device: 300)
    monkeypatch.setattr(complex_data, "_solve_whole", lambda A, *rest: pieces.append(len(A)) or whole(A, *rest))
    assert_close(tuple(lstsq(A.mH, B.conj(), driver="gelss")), tuple(gelsd(A.mH, B.conj())))
    assert pieces == [3, 3, 1]


@REAL_AND_COMPLEX
@pytest.mark.parametrize("rcond", [None, 0.4])
@pytest.mark.parametrize("shape", [(6, 4), (4, 5)])
def test_derivatives_also_at_equal_singular_values(dtype, rcond, shape):
    A, (B,) = of_spectrum(*shape, [2, 2, 0.5, 0.5], dtype), random((shape[0], 1), dtype=dtype)
    inputs = A.requires_grad_(), B.requires_grad_()

    def results(A, B):
        return lstsq(A, B, rcond, driver="gels")[: 1 + (shape[0] > shape[1])]

    assert gradcheck(results, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(results, inputs, fast_mode=True)


def test_the_fourth_derivative_of_a_truncated_solution():
    A, (B, direction) = of_spectrum(5, 3, [3, 2, 0.7]), random((5,), (5, 3))

    def by_svd(A):
        U, S, Vh = torch.linalg.svd(A, full_matrices=False)
        return B @ U[:, :2] / S[:2] @ Vh[:2]

    def fourth(solve):
        step = torch.zeros((), dtype=F64, requires_grad=True)
        value = solve(A + step * direction).sum()
        for _ in range(4):
            (value,) = torch.autograd.grad(value, step, create_graph=True)
        return value

    assert_close(fourth(lambda A: lstsq(A, B, 0.5).solution), fourth(by_svd))


@REAL_AND_COMPLEX
@pytest.mark.parametrize("rcond", [None, 0.4])
def test_transforms(dtype, rcond):
    A, B, other = random((3, 7, 3), (3, 7), (3, 7, 3), dtype=dtype)

    def fields(A, B):
        return tuple(lstsq(A, B, rcond, driver="gelsd"))

    def loss(A, B):
        return lstsq(A, B, rcond).solution.abs().square().sum()

    assert_close(torch.func.vmap(fields)(A, B), fields(A, B))
    assert_close(make_fx(fields)(A, B)(other, B), fields(other, B))
    assert [t.shape for t in fields(A.to("meta"), B.to("meta"))] == [t.shape for t in fields(A, B)]
    mapped = torch.func.vmap(torch.func.grad(loss))(A, B)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")(A.requires_grad_(), B)
    wanted = torch.autograd.grad(loss(A, B), A)[0]
    assert_close((mapped, torch.autograd.grad(compiled, A)[0]), (wanted, wanted))


def test_autocast_takes_half_precision_as_torch_does():
    A, B = torch.randn(9, 2).bfloat16(), torch.randn(9)
    with torch.autocast("cpu"):
        found = lstsq(A, B, 0.9, driver="gelsd")
    assert_close(tuple(found), tuple(lstsq(A.float(), B, 0.9, driver="gelsd")), rtol=0, atol=0)


@pytest.mark.parametrize(
    "A, B, options, message",
    [
        (torch.ones(4), torch.ones(4), {}, r"A\[:, None\]"),
        (torch.ones(4, 2), torch.ones(3), {}, r"B has shape \(3,\)"),
        (torch.ones(3, 4, 2), torch.ones(4, 1), {}, "as many dimensions"),
        (torch.ones(3, 4, 2), torch.ones(2, 4, 1), {}, "broadcasts"),
        (torch.ones(4, 2), torch.ones(4).double(), {}, "cast both"),
        (torch.ones(4, 2).long(), torch.ones(4).long(), {}, "cast both"),
        (torch.ones(4, 2).to_sparse(), torch.ones(4), {}, "to_dense"),
        (torch.ones(4, 2), torch.ones(4, device="meta"), {}, "B is on meta"),
        (torch.ones(4, 2), torch.ones(4), dict(driver="svd"), "driver must be"),
        (torch.ones(4, 2), torch.ones(4), dict(rcond=torch.nan), "rcond must be"),
    ],
)
def test_bad_arguments(A, B, options, message):
    with pytest.raises(RuntimeError, match=message):
        lstsq(A, B, **options)


def test_fit_points_complex_data_here():
    for X in torch.ones(4, 2, dtype=C64), torch.ones(4, 2, dtype=C64).numpy():
        with pytest.raises(TypeError, match=r"torchlinreg\.linalg\.lstsq"):
            tlr.fit(X, torch.ones(4))
