"""Tell the user, once for each cause, that a GPU takes the portable route in place of a Triton kernel."""

import warnings

# The environment variable that picks the back end for CUDA tensors.
CUDA_SWITCH = "TORCHLINREG_CUDA"

_told: set[str] = set()


def warn_of_portable_route(cause: str) -> None:
    if cause not in _told:
        _told.add(cause)
        warnings.warn(
            f"torchlinreg: {cause}. Plain torch takes its place, which is as accurate but slower. "
            f"Set {CUDA_SWITCH}=portable to use no kernels at all.",
            RuntimeWarning,
            stacklevel=1,
        )


def describe_error(error: BaseException) -> str:
    """The first cause, in one line. A compiler puts the source that it failed on before its message."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:300]}"
