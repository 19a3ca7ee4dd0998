"""Kernels are built from stages: functions that Numba compiles and caches one by one.

A stage calls another through a symbol. Numba would otherwise copy the callee into each caller and
optimise it again there, which multiplies the time to the first fit. No stage raises, and none
assumes that numbers are finite.
"""

import re
from collections.abc import Callable
from typing import Any, get_type_hints

from llvmlite import binding
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import intrinsic, lower_builtin

from . import disk_cache
from .compiler import StageCompiler, collector_paused

_PLAIN = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.void}
# The compiled code, which is called by its address only.
_libraries: list[Any] = []


def stage(function: Any, variant: str = "", reorder: bool = False, **kinds: Any) -> Any:
    """Compile `function` for its annotated types, or for those in `kinds`.

    Other stages call the result by name, or with `call_at` by its `address`. `variant` tells apart
    several stages made from one function. `reorder` lets scalar sums vectorise.
    """
    function.__qualname__ = function.__name__ + variant
    symbol, signature = f"{function.__module__}.{function.__qualname__}", _signature(function, kinds)

    def build() -> tuple[Any, str]:
        fastmath = {"contract", "reassoc"} if reorder else {"contract"}
        no_wrappers = dict(no_cpython_wrapper=True, no_cfunc_wrapper=True)
        jit = njit(signature, error_model="numpy", fastmath=fastmath, pipeline_class=StageCompiler, **no_wrappers)
        compiled = jit(function).overloads[signature.args]
        return compiled.library, compiled.fndesc.llvm_func_name

    def handle() -> None:
        raise TypeError(f"{symbol} can only be called from compiled code")

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        callee = cgutils.get_or_insert_function(builder.module, kind, symbol)
        return context.call_conv.call_function(builder, callee, signature.return_type, signature.args, values)[1]

    address = _load_or_build(f"stage {symbol} {reorder}", build)
    binding.add_symbol(symbol, address)
    infer_global(handle, types.Function(make_concrete_template(symbol, handle, [signature])))
    lower_builtin(handle, *signature.args)(lower)
    handle.__dict__.update(address=address, source=function)
    return handle


def variant_name(*settings: Any) -> str:
    """Tells apart the stages that are generated for different sources and settings."""
    return re.sub(r"\W+", "_", re.sub(r"torch\.|\w+=|Source", "", str(settings)))


def entry_point(function: Any) -> int:
    """Compile a function that C can call, and return its address."""

    def build() -> tuple[Any, str]:
        compiled = cfunc(_signature(function, {}), error_model="numpy")(function)
        return compiled._library, compiled.native_name

    return _load_or_build(f"entry point {function.__module__}.{function.__qualname__}", build)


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


@global_compiler_lock
def _load_or_build(key: str, build: Callable[[], tuple[Any, str]]) -> int:
    """The address of a function. `build` compiles it, and returns Numba's library and the function's name in it."""
    if saved := disk_cache.load(key):
        code, name = saved
        rtsys.initialize(cpu_target.target_context)  # the code may refer to Numba's run-time library
        library = cpu_target.target_context.codegen().unserialize_library(code)
    else:
        with collector_paused():
            library, name = build()
        disk_cache.save(key, (library.serialize_using_object_code(), name))
    _libraries.append(library)
    return library.get_pointer_to_function(name)
