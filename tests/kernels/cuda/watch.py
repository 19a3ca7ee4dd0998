"""Count what a call would cost on a GPU, while the CPU stands in for one."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# They return a number to the host, or a size that depends on the data, or check their own result.
WAITS = {
    "_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "unique_dim", "_unique2",
    "unique_consecutive", "_linalg_check_errors", "linalg_lstsq", "linalg_pinv", "_linalg_svd",
    "_linalg_eigh",
}  # fmt: skip


class Watch(TorchDispatchMode):
    """Records the operations that would make the host wait, those that would loop over a batch, and the launches.

    A Triton kernel is one launch. `bytes` is what torch's own launches read and write.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.loops, self.launches, self.bytes = [], [], [], 0

    def __enter__(self):
        self.patch = pytest.MonkeyPatch()
        if guard := sys.modules.get("torchlinreg.kernels.cuda.guard"):
            launch = guard.launch_unchecked

            def counted(kernel, *arguments, **constants):
                self.launches.append(kernel.__name__)
                with _disable_current_modes():  # the interpreter's own operations
                    launch(kernel, *arguments, **constants)

            self.patch.setattr(guard, "launch_unchecked", counted)
        return super().__enter__()

    def __exit__(self, *error):
        self.patch.undo()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in WAITS or (by_mask and any(t is not None and t.dtype is torch.bool for t in args[1])):
            self.waits.append(name)
        most_rows = dict(geqrf=256, linalg_lstsq=0, linalg_pinv=0, _linalg_svd=0, linalg_qr=0).get(name)
        if most_rows is not None and args[0].shape[-2] > most_rows and args[0].shape[:-2].numel() >= 16:
            self.loops.append(name)
        result = operation(*args, **kwargs or {})
        written = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.numel()]
        if written and not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            read = [t for t in tree_leaves(args[name in ("copy_", "fill_", "new_full") :]) if torch.is_tensor(t)]
            self.launches.append(name)
            self.bytes += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in read + written)
        return result
