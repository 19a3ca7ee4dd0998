"""Numba's compiler without the work that a stage does not need, which is half of all.

A stage has no arrays, reference counts, closures, `with` or `raise`. Whatever a later Numba renames here is
merely not skipped.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder

_SKIPPED = {
    "with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "rewrite_dynamic_raises",
    "make_function_op_code_to_jit_function", "inline_inlinables", "find_literally", "literal_unroll",
    "LiteralPropagation", "inline_overloads", "nopython_rewrites", "nopython_supported_feature_validation",
    "ir_legalization",  # it only adds the instructions that release references
}  # fmt: skip


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """It is optimised once. Numba does that three times, to remove reference counts in between."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class StageCompiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = DefaultPassBuilder.define_nopython_pipeline(state)
        pipeline.passes = [(step, purpose) for step, purpose in pipeline.passes if step.name() not in _SKIPPED]
        pipeline.finalize()
        return [pipeline]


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
