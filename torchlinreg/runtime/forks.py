"""Keep a forked process from waiting for its parent's threads, of which it has only the one that forked."""

import multiprocessing
import os
import sys
import threading
import time
import traceback
from types import FrameType

import torch

from . import openmp

# Seconds between two looks at a thread that is loading.
POLL_INTERVAL = 0.01
PACKAGE = __name__.partition(".")[0]
is_child = False


def _before_fork() -> None:
    # GNU's OpenMP would wait for its old threads in every large operation, torch's own too.
    openmp.runtime.release_threads()
    while any(_is_loading(frame) for thread, frame in sys._current_frames().items() if thread != threading.get_ident()):
        time.sleep(POLL_INTERVAL)


def _in_child() -> None:
    global is_child
    is_child = True


def _is_loading(frame: FrameType) -> bool:
    """Whether a thread imports or compiles for this package. It then holds locks that nobody frees in the child."""
    packages = [str(f.f_globals.get("__name__")).partition(".")[0] for f, _ in traceback.walk_stack(frame)][::-1]
    return PACKAGE in packages and not {"importlib", "numba"}.isdisjoint(packages[packages.index(PACKAGE) :])


if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork":
    torch.set_num_threads(1)  # a worker imports us, too late to release the threads; DataLoader does the same
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
