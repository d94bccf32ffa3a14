"""The process in which LLVM generates code. It runs as a script, and imports nothing of Terrazzo."""

import marshal
import os
import resource
import sys
from typing import Any


def generate(text: str, triple: str, cpu: str, features: str, output: str) -> bytes:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Kernels say what to unroll. More of it costs compile time and spills registers.
        options.loop_unrolling = False
        options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        for function in module.functions:
            if function.name.startswith("llvm.") and not any(function.attributes):
                raise RuntimeError(f"LLVM has no intrinsic {function.name}")
        return (
            bytes(machine.emit_object(module))
            if output == "object"
            else machine.emit_assembly(module).encode()
        )


def serve() -> None:
    """Answers requests until its input closes."""
    sys.path.append(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an ordinary error here
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever LLVM prints must not get between the replies
    import llvmlite.binding  # noqa: F401  (loads while the parent is still tracing)

    while True:
        try:
            request: Any = marshal.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        reply: bytes | str
        try:
            reply = generate(*request)
        except RuntimeError as error:
            reply = str(error)
        marshal.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
