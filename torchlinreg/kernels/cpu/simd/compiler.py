"""Numba's compiler without the work that a stage does not need.

A stage has no arrays, reference counts, inner functions, `with` or `raise`. Nothing here changes how
Numba compiles other code.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from operator import setitem
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.errors import TypingError
from numba.core.registry import cpu_target
from numba.extending import register_jitable

_SKIPPED = {
    "with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "rewrite_dynamic_raises",
    "make_function_op_code_to_jit_function", "inline_inlinables", "find_literally", "literal_unroll",
    "LiteralPropagation", "inline_overloads", "nopython_rewrites", "nopython_supported_feature_validation",
    "ir_legalization",  # it only adds the instructions that release references
}  # fmt: skip


class _Library(JITCodeLibrary):
    """It is optimised once. Numba does that three times, to remove reference counts in between."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _Operator(types.Function):
    """It remembers its signatures. Numba tries dozens of templates for each `+` and `[]`, several times over."""

    def get_call_type(self, _: Any, args: Any, kws: Any) -> Any:
        if (signature := _signature(self, tuple(args))) is None:
            raise TypingError(f"{self.typing_key.__name__} does not take {args}")
        return signature


@cache
def _signature(operator: _Operator, args: tuple[Any, ...]) -> Any:
    with suppress(TypingError):
        return types.Function.get_call_type(operator, cpu_target.typing_context, args, {})
    return None


class _Typing:
    """Numba's typing context, with those operators."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_value_type(self, value: Any) -> Any:
        found = cpu_target.typing_context.resolve_value_type(value)
        is_operator = type(found) is types.Function and getattr(value, "__module__", "") == "_operator"
        return _Operator(found.templates) if is_operator else found

    def resolve_setitem(self, *args: Any) -> Any:
        return self.resolve_value_type(setitem).get_call_type(self, args, {})


_TYPING = _Typing()


class StageCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = state.targetctx.typing_context = _TYPING  # the target context is this function's own copy
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [(step, purpose) for step, purpose in pipeline.passes if step.name() not in _SKIPPED]
        pipeline.finalize()
        return [pipeline]


# Makes a plain function callable from stages, which each get a copy of its code.
helper = register_jitable(pipeline_class=StageCompiler, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes so many objects that Python would search all of torch's for garbage, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
