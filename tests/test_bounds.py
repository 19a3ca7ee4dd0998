"""The CPU kernels use raw pointers, so every array here ends or starts at a page that faults."""

import sys

import pytest
from test_process import run_python

GUARDED = """
    import ctypes, itertools, math, mmap
    from torchlinreg.kernels import routing
    plain_empty, mprotect = torch.empty, ctypes.CDLL(None).mprotect

    def empty(*shape, dtype=torch.float32, device="cpu"):
        shape = shape[0] if shape and not isinstance(shape[0], int) else shape
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        if not size:
            return plain_empty(shape, dtype=dtype)
        inner = -(-size // page) * page
        memory = mmap.mmap(-1, inner + 2 * page)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        assert not any(mprotect(ctypes.c_void_p(start + at), page, 0) for at in (0, page + inner))
        offset = page + at_end * (inner - size)
        return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    torch.empty = empty
    torch.Tensor.new_empty = lambda t, *shape, dtype=None, device=None: empty(*shape, dtype=dtype or t.dtype)
    shapes = [(1, 3, 1, 1), (9, 13, 3, 1), (9, 37, 5, 2), (17, 67, 14, 7), (1, 9001, 3, 1),
              (2, 1001, 33, 1), (9, 5, 35, 2), (1, 21, 2, 301), (1, 420, 165, 1)]
    dtypes = torch.float32, torch.float64
    for at_end, routing.NARROW_COST, shape, dtype in itertools.product((0, 1), (0, 10**9), shapes, dtypes):
        batch, rows, features, targets = shape
        X, y, weights = (empty(batch, rows, *n, dtype=dtype).uniform_() for n in ((features,), (targets,), ()))
        X[0, :, -1] = X[0, :, 0] if batch > 1 else X[0, :, -1]
        routing.MIN_ROW_NUMBERS = 0
        inputs = [t.requires_grad_() for t in (X, y, weights)]
        model = tlr.fit(X, y, weights=weights)
        assert all(t.isfinite().all() for t in torch.autograd.grad(model.residuals(X, y).sum(), inputs))
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_no_kernel_leaves_its_arrays():
    assert run_python(GUARDED) == "done"
