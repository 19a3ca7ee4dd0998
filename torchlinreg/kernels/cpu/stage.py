"""Kernels are built from stages: functions that Numba compiles and caches one by one.

A stage calls another through a symbol. Numba would otherwise copy the callee into each caller and
optimise it again there, which multiplies the time to the first fit. No stage raises, and none
assumes that numbers are finite.
"""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

from llvmlite import binding
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import intrinsic, lower_builtin

_PLAIN = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}

# Numba's cache notices changes to a function's own file only, but stages share constants, record
# layouts and intrinsics. This digest is part of every cached name.
_HERE = Path(__file__).parent
_SOURCES = [*sorted(_HERE.glob("*.py")), *sorted(_HERE.glob("dense/*.py")), _HERE.parents[1] / "tolerances.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class _Captured:
    """Stands in for a function that a stage has captured from an enclosing scope.

    Numba's cache key is a pickle of the closure, and a function pickles differently in each process.
    """

    def __init__(self, function: Any) -> None:
        cpu_target.typing_context.refresh()
        self.function, self._numba_type_ = function, cpu_target.typing_context.resolve_value_type(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()


def stage(function: Any, variant: str = "", reorder: bool = False, **kinds: Any) -> Any:
    """Compile `function` for its annotated types, or for those in `kinds`.

    Other stages call the result by name, or with `call_at` by its `address`. `variant` tells apart
    several stages made from one function. `reorder` lets scalar sums vectorise.
    """
    for cell in function.__closure__ or ():
        if not isinstance(cell.cell_contents, int):
            cell.cell_contents = _Captured(cell.cell_contents)
    signature = _signature(function, kinds)
    fastmath = {"contract", "reassoc"} if reorder else {"contract"}
    options = dict(fastmath=fastmath, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    compiled = _compile(njit, function, variant, signature, options).overloads[signature.args]
    symbol = f"{function.__module__}.{function.__qualname__}"

    def handle() -> None:
        raise TypeError(f"{symbol} can only be called from compiled code")

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
        return context.call_conv.call_function(builder, callee, signature.return_type, signature.args, values)[1]

    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    binding.add_symbol(symbol, address)
    infer_global(handle, types.Function(make_concrete_template(symbol, handle, [signature])))
    lower_builtin(handle, *signature.args)(lower)
    handle.__dict__.update(address=address, compiled=compiled, source=function)
    return handle


def variant_name(*settings: Any) -> str:
    """Tells apart the stages that are generated for different sources and settings."""
    return re.sub(r"\W+", "_", re.sub(r"torch\.|\w+=|Source", "", str(settings)))


def entry_point(function: Any) -> Any:
    """Compile a function that C can call at its `address`."""
    return _compile(cfunc, function, "", _signature(function, {}), {})


def _indirect(result: Any) -> Any:
    @intrinsic
    def call(_: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kinds, values = [types.unliteral(kind) for kind in arguments], cgutils.unpack_tuple(builder, args[1])
            callee = builder.inttoptr(args[0], context.call_conv.get_function_type(result, kinds).as_pointer())
            return context.call_conv.call_function(builder, callee, result, kinds, values)[1]

        return result(types.int64, arguments), emit

    return call


# (address, tuple of arguments): call a stage that returns nothing, or one that returns a bool.
call_at, ask_at = _indirect(types.void), _indirect(types.boolean)


def _signature(function: Any, kinds: dict[str, Any]) -> Any:
    hints = get_type_hints(function, include_extras=True) | kinds
    *parameters, result = (_PLAIN.get(hint) or hint.__metadata__[0] for hint in hints.values())
    return result(*parameters)


def _compile(jit: Callable[..., Any], function: Any, variant: str, signature: Any, options: dict[str, Any]) -> Any:
    function.__qualname__ = f"{function.__name__}{variant}_{_DIGEST:08x}"
    try:
        return jit(signature, cache=True, error_model="numpy", **options)(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return jit(signature, error_model="numpy", **options)(function)  # no folder is writable
