"""The process in which LLVM generates code. It runs as a script, and imports nothing of Terrazzo."""

import marshal
import os
import queue
import resource
import signal
import sys
import threading
from typing import Any


def generate(text: str, triple: str, cpu: str, features: str, output: str) -> bytes:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A driver optimises SPIR-V itself, and LLVM's passes would make types that SPIR-V lacks.
    is_spirv = triple.startswith("spirv")
    level, model = (0, "default") if is_spirv else (2, "small")
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=level, reloc="pic", codemodel=model
    )
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        # Kernels say what to unroll. More of it costs compile time and spills registers.
        options.loop_unrolling = False
        options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        pipeline = passes.getModulePassManager()
        if is_spirv:
            pipeline.add_aggressive_dce_pass()
        pipeline.run(module, passes)
        for function in module.functions:
            if function.name.startswith("llvm.") and not any(function.attributes):
                raise RuntimeError(f"LLVM has no intrinsic {function.name}")
        return (
            bytes(machine.emit_object(module))
            if output == "object"
            else machine.emit_assembly(module).encode()
        )


def receive(requests: "queue.SimpleQueue[Any]") -> None:
    """Queue requests, and end the process when its input closes, which the parent's death does too."""
    try:
        while True:
            requests.put(marshal.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def serve() -> None:
    """Answer requests. One that takes more CPU time than it allows ends the process with SIGPROF."""
    sys.path.append(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an ordinary error here
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever LLVM prints must not get between the replies
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=receive, args=(requests,), daemon=True).start()  # LLVM runs without the GIL
    import llvmlite.binding as llvm  # loads while the parent is still tracing

    # Else any use of AMD's accumulator registers puts all MFMA results there, out of vector code's reach.
    if llvm.llvm_version_info >= (22,):
        llvm.set_option("", "-amdgpu-mfma-vgpr-form")

    while True:
        seconds, *request = requests.get()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        reply: bytes | str
        try:
            reply = generate(*request)
        except RuntimeError as error:
            reply = str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        marshal.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
