"""Compiling LLVM text to callable functions, with a cache in memory and on disk."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from ortgrad.kernels.codegen.language import SYMBOL
from ortgrad.kernels.codegen.processor import Processor
from ortgrad.store import digest, open_store

_lock = threading.Lock()
# Code is never unloaded: a tensor that outlives its model still calls into it to be freed.
_loaded: dict[str, Any] = {}


def addresses(source: str, processor: Processor, names: Sequence[str]) -> list[int]:
    key = digest(source, processor, llvm.llvm_version_info)
    with _lock:
        if key not in _loaded:
            store = open_store()
            code = store and store.read(key)
            if not code:
                code = object_code(source, processor)
                if store:
                    store.write(key, code)
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                library.export_symbol(SYMBOL + name)
            _loaded[key] = library.link(_linker(), key)
        return [_loaded[key][SYMBOL + name] for name in names]


def object_code(source: str, processor: Processor) -> bytes:
    machine = _machine(processor)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        # The source is already vectorised, and unrolled where that helps.
        options = llvm.create_pipeline_tuning_options(1)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_object(module)


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
