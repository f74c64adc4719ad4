"""Kernels compiled ahead of time: code objects, and a manifest that tells any host how to launch them."""

import json
import os
from pathlib import Path
from typing import Any

from roller.lowering.variant import Argument, Integer, Launch, Pointer, ScalarBits, TensorMap
from roller.ops.dimensions import Dimensions
from roller.ops.errors import RollerError
from roller.program import Program

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def _name(tensor: str) -> str:
    """A temporary's name starts with NUL, which would end it in C."""
    return tensor.replace("\0", "temporary:")


def _argument(argument: Argument) -> tuple[dict[str, Any], int]:
    """Its description and its alignment."""
    match argument:
        case Pointer(tensor):
            return {"kind": "pointer", "size": 8, "tensor": _name(tensor)}, 8
        case ScalarBits(name):
            return {"kind": "scalar", "size": 4, "scalar": name}, 4
        case Integer(value, bits):
            return {"kind": "integer", "size": bits // 8, "value": value}, bits // 8
        case TensorMap():
            return {"kind": "tensor_map", "size": 128, **vars(argument), "tensor": _name(argument.tensor)}, 64


def _launch(launch: Launch, code_object: str) -> dict[str, Any]:
    arguments, offset = [], 0
    for described, alignment in map(_argument, launch.arguments):
        offset += -offset % alignment
        arguments.append({"offset": offset, **described})
        offset += described["size"]
    return {**vars(launch), "code_object": code_object, "argument_bytes": offset, "arguments": arguments}


def manifest(program: Program) -> dict[str, Any]:
    """For dense tensors of the program's pinned sizes, aligned to 16 bytes."""
    cmd, call = program.command, program.described_call
    schedule, suffix = program.variant.schedule(call), "hsaco" if program.target.vendor == "amd" else "cubin"
    tensors = {}
    for name, declared in program.interface.declarations.items():
        shape = call.shapes[cmd.tensors[name]]
        tensors[name] = {
            "role": "output" if declared.is_output else "input",
            "type": declared.tensor.dtype.name,
            "shape": shape,
            "bytes": declared.dense_storage(shape)[1],
            "layout": str(declared.layout),
            "layout_steps": declared.layout.to_dict(),
            **vars(call.storage[name]),
        }
    return {
        "format": FORMAT_VERSION,
        "target": program.target.name,
        "sizes": program.sizes | Dimensions(cmd, program.sizes).free_sizes,
        "parameters": program.parameters,
        "tensors": tensors,
        "scalars": {name: cmd.dtype(name).name for name in cmd.scalars},
        "temporaries": [vars(each) | {"name": _name(each.name)} for each in schedule.temporaries],
        "launches": [_launch(each, f"{index}_{each.symbol}.{suffix}") for index, each in enumerate(schedule.launches)],
    }


def write(program: Program, folder: Path) -> list[Path]:
    """Writes each kernel's code object, listing and IR, then the manifest."""
    folder = Path(os.path.expanduser(folder))
    if (earlier := folder / MANIFEST).exists() and b'"launches"' not in earlier.read_bytes():
        raise RollerError(f"{earlier} is not one of Roller's, and would be overwritten: choose another folder")
    described, files = manifest(program), {}
    for kernel, launch in zip(program.kernels, described["launches"], strict=True):
        binary, stem = kernel.binary, Path(launch["code_object"]).stem
        if not binary.code_object:
            raise RollerError("a cubin needs NVIDIA's assembler, ptxas; it comes with Roller's `cuda` extra")
        files[launch["code_object"]] = binary.code_object
        files[f"{stem}.{'s' if program.target.vendor == 'amd' else 'ptx'}"] = binary.assembly.encode()
        files[f"{stem}.ll"] = binary.llvm_ir.encode()
    files[MANIFEST] = json.dumps(described, indent=1, default=str).encode()
    folder.mkdir(parents=True, exist_ok=True)
    earlier.unlink(missing_ok=True)  # or a write that fails half-way would leave it describing other kernels
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]
