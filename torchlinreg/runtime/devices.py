"""What differs on a GPU: the host must not wait for it, and host data has to be brought there."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

CPU = torch.device("cpu")
# The device types that queue their work, so that reading a result on the host stalls both.
GPU_TYPES = {"cuda"}
# Those that cannot hold float64, so that the CPU computes for them.
WITHOUT_FLOAT64 = {"mps"}


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA card, and (0, 0) for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy host tensors to a GPU, on a stream of their own, while it works on the last ones.

    On return all earlier work of the current stream is done, so a loop over chunks holds two at
    most. The copies may still be under way; later work of the current stream waits for them.
    """
    current, copier = torch.cuda.current_stream(device), _copy_stream(device)
    staged = [pinned(tensor) for tensor in tensors]
    with torch.cuda.stream(copier):
        moved = [tensor.to(device, non_blocking=True) for tensor in staged]
    current.synchronize()
    current.wait_stream(copier)
    for tensor in moved:
        tensor.record_stream(current)
    return moved


def pinned(tensor: Tensor) -> Tensor:
    """A copy in page-locked memory. Torch reuses that only once a transfer from it has ended."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)
