"""Promises 6 to 8: the same bits, bounded memory, and a good citizen of its process."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchlinreg as tlr
from tests import calls
from tests.reference import F32, ROOT, constructed, randn
from torchlinreg.inputs import memory
from torchlinreg.runtime import threads

SHAPES = [(5000, 20, 3), (1, 200_000, 6), (40, 200, 30), (10, 8, 50)]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork or /proc")


def run_python(code, imports="torch, torchlinreg as tlr", **environment):
    """Run in a new process, after the `imports`, and return what it prints."""
    code = f"import {imports}\n" + textwrap.dedent(code)
    paths = str(ROOT)
    environment = os.environ | {"PYTHONPATH": paths} | environment
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("solver", ["auto", "lstsq", "pinv", "gd"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_bits_whatever_the_settings(fit, solver, shape):
    X, y = randn(*shape, dtype=F32), randn(*shape[:2], dtype=F32)
    X[0, :, 0] = X[0, :, 1]
    first = fit(X, y, solver=solver)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            second = fit(X, y, solver=solver)
            predictions = second.predict(X)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(first.coef, second.coef) and torch.equal(first.predict(X), predictions)


def test_calls_from_several_threads():
    jobs = [(randn(*shape), randn(*shape[:2])) for shape in SHAPES]
    want = [tlr.fit(*job).coef for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda job: tlr.fit(*job).coef, jobs * 5), want * 5))


def test_many_threads_on_few_problems(monkeypatch):
    monkeypatch.setattr(threads, "available", lambda: 12)
    for batch, rows, features in ((), 900, 200), ((3,), 5001, 40), ((100,), 400, 9):
        X, y, coef, _ = constructed(batch, rows, features)
        torch.testing.assert_close(tlr.fit(X, y).coef, coef.double(), rtol=0, atol=1e-12)


@linux_only
def test_no_global_state_changes_and_forked_workers_fit():
    assert run_python("""
        import multiprocessing, os, random, sys, numpy as np
        assert not {"numba", "triton", "pandas", "scipy", "matplotlib"} & set(sys.modules)
        def state():
            return (torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True), dict(os.environ),
                    torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(),
                    torch.get_float32_matmul_precision(), torch.is_grad_enabled(), np.geterr())
        torch.set_num_threads(3)
        X, y = torch.randn(9000, 20, 3), torch.randn(9000, 20)
        before = state()
        want = [tlr.fit(X, y, solver=solver).coef for solver in ("auto", "pinv", "gd")][0]
        assert state() == before
        class Fits(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): return tlr.fit(X, y).coef
        loader = torch.utils.data.DataLoader(Fits(), None, num_workers=2, multiprocessing_context="fork")
        assert all(torch.equal(coef, want) for coef in loader)
        if not os.fork():  # with torch's thread count left as it is
            os._exit(int(not np.array_equal(tlr.fit(X, y).coef.numpy(), want.numpy())))
        print(os.wait()[1])
    """) == "0"  # fmt: skip


@linux_only
def test_every_call_in_forked_workers():
    """The first fork comes while a thread loads the kernels, and the others once OpenMP has its threads."""
    assert run_python("""
        import math, multiprocessing, os, sys, threading
        from tests import calls
        from torchlinreg.kernels import routing
        routing.NARROW_COST = math.inf  # or kernels would be compiled for these shapes
        torch.set_num_threads(2)
        def in_worker(function, *arguments):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(function, arguments).get(timeout=200)
        def small_fit():
            return tlr.fit([[0], [1], [2]], [1, 3, 5]).coef.item()
        def with_own_threads():
            before = torch.get_num_threads()
            torch.set_num_threads(3)
            return before, torch.ones(10**6).sum().item(), in_child()
        def in_child():
            return os.wait()[1] if os.fork() else os._exit(torch.ones(10**6).sum().item() != 10**6)
        loader = threading.Thread(target=small_fit)
        loader.start()
        while "numba" not in sys.modules:
            loader.join(0.001)
        assert in_worker(small_fit) == 2
        want = calls.results(36_000)
        torch.testing.assert_close(in_worker(calls.results, 36_000), want, equal_nan=True)
        print(*in_worker(with_own_threads), torch.get_num_threads())
    """) == "2 1000000.0 0 2"  # fmt: skip


@linux_only
def test_a_forked_worker_that_imports_the_package_itself():
    assert run_python("""
        import multiprocessing
        torch.set_num_threads(2)
        X = torch.randn(9000, 20, 3).exp()
        def work():
            import torchlinreg as tlr
            return tlr.fit(X, X[..., 0]).coef.mean(0).round().long().tolist()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work).get(timeout=200))
    """, imports="torch") == "[1, 0, 0]"  # fmt: skip


@linux_only
def test_memory_is_bounded():
    """Each input would take more than 256 MB as float64, or once copied for each problem."""
    printed = run_python("""
        def status(key):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) / 1024
        tall, shared, wide = torch.randn(10_000_000, 4), torch.randn(1, 2000, 20), torch.randn(40, 1_000_000)
        tall[:, 2] = tall[:, 1]
        for solver, X, y, weights in [
            *((solver, tall[:, :3], tall[:, 3], None) for solver in ("auto", "lstsq", "pinv")),
            *((solver, shared, wide.view(-1, 2000), None) for solver in ("auto", "pinv")),
            *((solver, shared, wide.view(-1, 2000)[:1000], torch.rand(1000, 2000)) for solver in ("auto", "lstsq")),
            *((solver, wide, torch.randn(40), None) for solver in ("auto", "lstsq")),
        ]:
            tlr.fit(X[..., :30, :30], y[..., :30], solver=solver, ridge=1.0)
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmRSS")
            tlr.fit(X, y, weights=weights, solver=solver).mse(X, y)
            print(status("VmHWM") - before)
        for X, y in (tall[:, :3], tall[:, 3]), (shared, wide.view(-1, 2000)[:1000]):
            X = X.detach().requires_grad_()
            open("/proc/self/clear_refs", "w").write("5")
            before, model = status("VmRSS"), tlr.fit(X, y)
            (model.predict(X) if X.ndim == 3 else model.coef).sum().backward()
            print(status("VmHWM") - before - X.nbytes / 2**20)
    """)
    assert max(map(float, printed.split())) < 256, printed


def test_the_four_lane_kernels_of_other_processors():
    """As compiled for a processor with none of the optional vector instructions."""
    assert run_python("""
        from tests.reference import constructed
        from torchlinreg.kernels.cpu.simd.vector import LANES
        for shape in ((9001,), 23, 3), ((9,), 99, 17, 4), ((), 90_001, 5), ((), 53, 7, 1003):
            for dtype in torch.float32, torch.float64:
                X, y, coef, _ = constructed(*shape, dtype=dtype)
                for solver in "auto", "lstsq":
                    torch.testing.assert_close(tlr.fit(X, y, solver=solver).coef, coef.to(dtype), rtol=0, atol=1e-6)
        X, y = torch.randn(9, 7, 40).double(), torch.randn(9, 7, 2).double()
        torch.testing.assert_close(tlr.fit(X, y).coef, tlr.fit(X, y, solver="pinv").coef)
        torch.testing.assert_close(tlr.fit(X[0], y[0]).predict(X[0]), y[0])
        from tests.model.test_evaluation import check
        for shape in (1, 20_001, 3, 1), (1, 20_001, 6, 1), (3, 21, 13, 7):
            check(*shape, gaps=True)
        halves = torch.arange(-2**15, 2**15).to(torch.int16).view(torch.float16)[:, None]
        identity = tlr.fit([[-1], [1]], [-1, 1], intercept=False)
        torch.testing.assert_close(identity.predict(halves), halves[:, 0].double(), rtol=1e-15, atol=0, equal_nan=True)
        print(LANES)
    """, NUMBA_CPU_NAME="generic") == "4"  # fmt: skip


def test_every_call_with_numba_switched_off(tmp_path):
    run_python(f"""
        import numpy as np
        from tests import calls
        np.savez({str(tmp_path / "results")!r}, **calls.results(24))
    """, NUMBA_DISABLE_JIT="1")  # fmt: skip
    torch.testing.assert_close(dict(np.load(tmp_path / "results.npz")), calls.results(24), equal_nan=True)


def test_a_second_process_compiles_nothing():
    code = "tlr.fit(torch.randn(9000, 20, 3), torch.randn(9000, 20))"
    run_python(code)
    log = run_python(code, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log


def test_a_spawned_worker_returns_its_model():
    X, y = randn(3, 9, 2), randn(3, 9)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert torch.equal(pool.submit(tlr.fit, X, y).result().coef, tlr.fit(X, y).coef)


@linux_only
def test_ctrl_c_ends_a_long_call_and_the_next_one_works():
    """Left alone, these calls would run for hours, minutes and minutes."""
    assert run_python("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        series = torch.randn(3_000_000)
        batch = series.as_strided((1_000_000, 8000, 200), (1, 200, 1)), series.as_strided((1_000_000, 8000), (1, 3))
        lone = series[:200].expand(2 * 10**9, 200), series[0].expand(2 * 10**9)
        few = batch[0][:16], batch[1][:16]
        model = tlr.fit(*few)
        model[0].mse(few[0][0], few[1][0]), tlr.fit(lone[0][:9000], lone[1][:9000], solver="cholesky")
        for call, data in (tlr.fit, batch), (tlr.fit, lone), (model[0].mse, lone):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call(*data)
            except KeyboardInterrupt:
                print(torch.equal(tlr.fit(*few).coef, model.coef))
    """).split() == ["True"] * 3  # fmt: skip


@linux_only
def test_a_result_that_cannot_fit_is_refused_at_once():
    X, y = torch.zeros(500_000, 1, 4, 2), torch.zeros(1, 500_000, 4)
    with pytest.raises(ValueError, match=r"model would take .* GB.*X as \(500000, 1, 4, 2\).*broadcast"):
        tlr.fit(X, y)
    with pytest.raises(ValueError, match="predictions would take"):
        tlr.fit(X, y[0, :, None]).predict(X.transpose(0, 1))


CONTROL_GROUPS = {
    "version 2": ("0::/\n", {"memory.max": 2e8}),
    "a limit further up": ("0::/job/step\n", {"job/memory.max": 2e8, "job/step/memory.max": "max"}),
    "version 1": ("5:cpu:/a\n4:memory:/b\n0::/\n", {"memory/b/memory.limit_in_bytes": 2e8, "a/memory.max": 1}),
    "the container's group as the root": ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 2e8}),
}
OVERSIZED = [
    lambda X, y: tlr.fit(X, y),
    lambda X, y: tlr.fit(X[0, 0], y[0, 0]).predict(X.expand(-1, y.shape[1], -1, -1)),
    lambda X, y: tlr.fit_rolling(X, y, 3),
    lambda X, y: tlr.ridge_cv(X, y, [1.0]),
    lambda X, y: tlr.summarize(X, y),
    lambda X, y: tlr.fit_logistic(X, y),
    lambda X, y: tlr.Accumulator().update(X, y),
]


@linux_only
@pytest.mark.parametrize("layout", CONTROL_GROUPS)
def test_a_result_beyond_a_containers_limit_is_refused(tmp_path, monkeypatch, layout):
    own, limits = CONTROL_GROUPS[layout]
    for name, content in ({"own": own} | limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else f"{content:.0f}\n")
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS_ROOT", tmp_path)
    for call in OVERSIZED:
        with pytest.raises(ValueError, match=r"limit of this container or job is 0\.2 GB"):
            call(torch.zeros(4000, 1, 4, 2), torch.zeros(1, 4000, 4))
    memory.check_room("what fits", 190_000_000, torch.device("cpu"))


def test_lapack_on_the_team_after_the_thread_count_was_set():
    assert run_python("""
        for count in 1, 2, 3:
            torch.set_num_threads(count)
            before = torch.__config__.parallel_info()
            for shape in (70_000, 31), (12, 900, 140), (64, 60, 40):
                X = torch.randn(shape, dtype=torch.float64)
                assert (tlr.fit(X, X[..., 0], solver="pinv").coef[..., 0] - 1).abs().max() < 1e-12
            assert torch.__config__.parallel_info() == before
        print("done")
    """) == "done"  # fmt: skip


@linux_only
def test_a_fork_while_another_thread_updates_a_stream():
    assert run_python("""
        import multiprocessing, threading
        stream, X = tlr.Accumulator(), torch.randn(5, 2)
        holder = threading.Thread(target=stream._lock.acquire)
        holder.start(), holder.join()
        def work():
            return int(stream.update(X, X[:, 0]).state_dict()["rows"])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work).get(timeout=200))
    """) == "5"  # fmt: skip
