"""Kernels are built from stages: functions that Numba compiles and caches one by one.

A stage calls another through a C symbol. Numba would otherwise copy the callee into each caller
and optimise it again there, which multiplies the time to the first fit.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

from llvmlite import binding
from numba import cfunc, types

# A bool travels as an integer: Numba mistypes the bool that an external function returns.
_PLAIN = {int: types.int64, float: types.float64, bool: types.int64, type(None): types.void}

# Numba's cache notices changes to a function's own file only, but stages share constants, record
# layouts and intrinsics. This digest is part of every cached name.
_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), _HERE.parents[1] / "tolerances.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def stage(
    function: Callable[..., Any], variant: str = "", reorder: bool = False, **kinds: Any
) -> Any:
    """Compile `function` for its annotated types, or for those in `kinds`.

    The result can be called from other stages, and has an `address` for `threads.launch`.
    `reorder` lets scalar sums be reordered, so that they vectorise. No stage assumes finite numbers.
    """
    hints = get_type_hints(function, include_extras=True) | kinds
    *parameters, result = (_PLAIN.get(hint) or hint.__metadata__[0] for hint in hints.values())
    signature = result(*parameters)
    function.__qualname__ = f"{function.__name__}{variant}_{_DIGEST:08x}"
    options = dict(
        error_model="numpy", fastmath={"contract", "reassoc"} if reorder else {"contract"}
    )
    try:
        compiled = cfunc(signature, cache=True, **options)(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        compiled = cfunc(signature, **options)(function)  # no folder is writable
    external = types.ExternalFunction(f"torchlinreg_{function.__qualname__}", signature)
    binding.add_symbol(external.symbol, compiled.address)
    external.address = compiled.address
    _ALIVE.append(compiled)
    return external


_ALIVE: list[Any] = []  # the machine code must outlive its symbol
