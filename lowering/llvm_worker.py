"""The child process that runs LLVM, which aborts on some errors instead of reporting them.

It is started as a script and imports nothing of Roller's, so that it is ready quickly.
"""

import functools
import marshal
import signal
import sys
from typing import Any


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _generate(llvm_ir: str, triple: str, processor: str, features: str, optimization: int, as_object: bool) -> bytes:
    llvm = _llvm()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=processor, features=features, opt=max(optimization, 2), reloc="pic", codemodel="default"
    )
    machine.set_asm_verbosity(True)  # the listing's comments give occupancy and loops
    # Parsing already depends on the data layout, so it cannot be set on the module afterwards.
    header = f'target triple = "{triple}" target datalayout = "{machine.target_data}" '
    with machine, llvm.create_context() as context, llvm.parse_assembly(header + llvm_ir, context) as module:
        module.verify()
        if optimization:
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(optimization))
            with builder, builder.getModulePassManager() as passes:
                passes.run(module, builder)
        return bytes(machine.emit_object(module) if as_object else machine.emit_assembly(module).encode())


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    _llvm()
    while True:
        try:
            request = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: bytes | str
        try:
            reply = _generate(*request)
        except RuntimeError as error:
            reply = str(error)
        marshal.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # where the parent found llvmlite
    _serve()
