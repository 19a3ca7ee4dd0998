"""Huge pages for large new tensors, which NumPy asks Linux for and torch does not."""

import ctypes
import mmap
import sys

from torch import Tensor

from .transforms import is_traced

# From this many bytes on, as in NumPy. glibc often maps such a tensor afresh, and page faults cost more than writing.
LARGE = 2**22
MADV_HUGEPAGE = 14


def on_huge_pages(tensor: Tensor) -> Tensor:
    """`tensor` itself, which must be new and not yet written. The system is free to ignore the request."""
    if type(tensor) is Tensor and tensor.nbytes >= LARGE and tensor.is_cpu and not is_traced():
        _advise(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _advise(address: int, size: int) -> None:
    if sys.platform == "linux":
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first_page, ctypes.c_size_t(size), MADV_HUGEPAGE)
