"""The table of moves, which keeps every released import path working after its code has moved.

An old path gives a view of the module that replaced it: the same objects, under their released names.
"""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# A released module, and the module that replaced it. Both are below `terrazzo`.
MOVED_MODULES = {
    "ops.mla": "ops.attn.mla",
    "ops.mla.arguments": "ops.attn.mla.program",  # a pickled PackedRows names it
    "bench.schemes": "bench.operators.linear",
    "checkpoints.encodings": "checkpoints.values",
    "checkpoints.stacks": "checkpoints.weights",
    "integrations.distributed.experts": "integrations.distributed.expert_parallel",
    "integrations.distributed.layers": "integrations.distributed.tensor_parallel",
    "integrations.transformers.llama4": "integrations.transformers.experts",
    "integrations.transformers.running": "integrations.transformers.adapter",
    "integrations.transformers.running.fast_path": "integrations.transformers.adapter",
    "integrations.transformers.running.forward": "integrations.transformers.adapter.forward",
    "integrations.transformers.running.layerwise": "integrations.transformers.adapter",
    "integrations.transformers.running.shortcuts": "integrations.transformers.adapter",
    "runtime.specialization": "runtime.jit.specialization",
    "verify.amd.banks": "verify.amd.isa.banks",
    "verify.amd.checker.gap_rules": "verify.amd.checker.wait_states",
    "verify.amd.checker.gaps": "verify.amd.checker.wait_states",
    "verify.amd.checker.indexing": "verify.amd.checker.modes",
    "verify.amd.checker.lds.arithmetic": "verify.amd.checker.lds.values",
    "verify.amd.checker.lds.check": "verify.amd.checker.lds",
    "verify.amd.checker.lds.memo": "verify.amd.checker.lds.races",
    "verify.amd.checker.lds.ordering": "verify.amd.checker.lds.races",
    "verify.amd.checker.lds.slicing": "verify.amd.checker.lds.exploration",
    "verify.amd.checker.matrix_timing": "verify.amd.checker.wait_states",
    "verify.amd.checker.scalar_forwarding": "verify.amd.checker.in_flight",
    "verify.amd.checker.tensor_queue": "verify.amd.checker.in_flight",
    "verify.amd.checker.waits": "verify.amd.isa.instructions",
    "verify.amd.chips": "verify.amd.isa.chips",
    "verify.amd.code_object": "verify.amd.isa.code_object",
    "verify.amd.descriptor": "verify.amd.isa.code_object",
    "verify.amd.disassembler": "verify.amd.isa.disassembler",
    "verify.amd.emulator.errors": "verify.emulation.outcomes",
    "verify.amd.emulator.meanings": "verify.amd.emulator.semantics",
    "verify.amd.instructions": "verify.amd.isa.instructions",
    "verify.amd.offload_bundle": "verify.amd.isa.offload_bundle",
    "verify.amd.operand_roles": "verify.amd.isa.instructions",
    "verify.amd.syntax": "verify.amd.isa.syntax",
}

_MODULE_FAST_PATHS = dict.fromkeys(
    ("_norm", "_gated_mlp", "_router"), "integrations.transformers.adapter._no_fast_path"
)

# For a moved module, each released name that its replacement lacks, and that object's path today.
MOVED_NAMES: dict[str, Mapping[str, str]] = {
    "integrations.distributed.experts": {
        "TravellingExperts": "integrations.distributed.expert_parallel.AllToAllExperts"
    },
    "integrations.distributed.layers": {
        "SummedLinear": "integrations.distributed.tensor_parallel.RowParallelLinear",
        "GatheredLinear": "integrations.distributed.tensor_parallel.ColumnParallelLinear",
        "SummedEmbedding": "integrations.distributed.tensor_parallel.VocabParallelEmbedding",
        "SummedExperts": "integrations.distributed.tensor_parallel.AllReduceExperts",
    },
    "integrations.transformers.running.fast_path": _MODULE_FAST_PATHS,
    "integrations.transformers.running.layerwise": _MODULE_FAST_PATHS,
    "integrations.transformers.running.shortcuts": {
        "_blank": "integrations.transformers.adapter._new_instance"
    },
    "runtime.specialization": {
        "Request": "runtime.jit.compile_key.CompileKey",
        "Specialization": "runtime.jit.specialization.Specialization",
        "specialize": "runtime.jit.specialization.specialize",
        "use_target": "host.provider.use_target",
    },
    "verify.amd.emulator.meanings": {"MEANINGS": "verify.amd.emulator.semantics.SEMANTICS"},
}


def _find(path: str) -> object:
    module, _, name = f"terrazzo.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


class _MovedModules:
    """An import hook. It is asked first, or a stale `__pycache__` folder would pass for a package."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_moved = package == "terrazzo" and rest in MOVED_MODULES
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("terrazzo.")
        new = importlib.import_module(f"terrazzo.{MOVED_MODULES[old]}")
        names = {name: _find(path) for name, path in MOVED_NAMES.get(old, {}).items()}
        vars(module).update(
            names,
            __all__=sorted({*getattr(new, "__all__", ()), *names}),
            __doc__=f"The released path of `{new.__name__}`.",
            __getattr__=lambda name: getattr(new, name),
        )


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: imports a submodule, moved or not, when it is first named."""
    path = f"{package}.{name}"
    if not name.isidentifier() or name.startswith("_") or find_spec(path) is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(path)


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
