"""Stand-ins for libamdhip64 and libcuda, so that the real bindings can be driven with no GPU.

Each is a C library, built here, whose functions all forward to the methods of a Python object. Bindings keep the
library that they first find, so a stand-in needs a process of its own.
"""

import ctypes
import os
import struct
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).parents[2]
INVALID_VALUE, OUT_OF_MEMORY, UNSUPPORTED_IN_CAPTURE = 1, 2, 900
RELAXED = 2
WORDS = 12
HOOK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
LOW = 0xFFFFFFFF  # the upper half of a 32-bit argument is undefined


def put(address, layout, *values):
    ctypes.memmove(address, packed := struct.pack(layout, *values), len(packed))


def get(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def run_alone(module, function, folder):
    """Runs `function(folder)` of a test module in a new process."""
    code = f"import pathlib, {module} as tests; tests.{function}(pathlib.Path({str(folder)!r}))"
    environment = {name: value for name, value in os.environ.items() if name != "ROLLER_EMULATE"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Driver:
    """What both drivers do alike. Device memory is host memory, and work is done as soon as it is queued."""

    prefix = ""
    aliases = {}  # noqa: RUF012
    extra_source = ""

    def __init__(self, library):
        self.blocks, self.launches, self.fills, self.modules, self.functions = {}, [], [], [], []
        self.failures = {}  # the status that a function returns, once
        self.captures, self.graph_objects, self.user_objects = {}, {}, []
        self.recorded, self.replayed, self.executables = {}, [], set()  # by graph; (graph, stream); graphs
        self.mode = self.capture_count = 0
        names = [name for name in dir(self) if name[0].isupper()] + list(self.aliases)
        words = ", ".join(f"w{index}" for index in range(WORDS))
        source = "typedef unsigned long word; word (*hook)(const char *, word *);\n" + "".join(
            f"word {self.prefix}{name}({words.replace('w', 'word w')}) "
            f'{{ return hook("{self.aliases.get(name, name)}", (word[]){{{words}}}); }}\n'
            for name in names
        )
        library.parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
        subprocess.run(command, input=source + self.extra_source, text=True, check=True)
        self.library, self._hook = ctypes.CDLL(library), HOOK(self._dispatch)
        ctypes.c_void_p.in_dll(self.library, "hook").value = ctypes.cast(self._hook, ctypes.c_void_p).value

    def _dispatch(self, name, words):
        method = getattr(self, name.decode())
        try:
            return self.failures.pop(name.decode(), 0) or method(*words[: method.__code__.co_argcount - 1]) or 0
        except Exception:
            traceback.print_exc()
            return INVALID_VALUE

    def bytes_at(self, address, size):
        (base,) = (base for base, block in self.blocks.items() if base <= address <= base + block.size - size)
        return self.blocks[base][address - base :][:size]

    def allocate(self, size):
        room = np.full(size + 512, 0xA5, np.uint8)
        block = room[-room.ctypes.data % 256 :][:size]
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def begin_capture(self, stream):
        self.capture_count += 1
        self.captures[stream] = self.capture_count

    def destroy_graph(self, graph):
        for pointer, destroy in self.graph_objects.pop(graph):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer)

    def record_launch(self, config, function, parameters):
        *sizes, stream, attributes, count = get(config, "7IPPI")
        listed = [get(attributes + 72 * index, "I4x3I") for index in range(count)]
        self.run(function, sizes, stream, parameters, {kind: tuple(value) for kind, *value in listed})

    def run(self, function, sizes, stream, parameters, attributes):
        launch = SimpleNamespace(**vars(self.functions[function - 1]), stream=stream, attributes=attributes)
        launch.grid, launch.block, launch.shared_bytes = tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6]
        self.execute(launch, lambda index, size: ctypes.string_at(get(parameters + 8 * index, "P")[0], size))
        self.launches.append(launch)

    def ModuleLoadData(self, module, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        segments, sections, segment_count, section_count = get(image + 32, "<QQ8xH2xH")
        self.modules.append(ctypes.string_at(image, max(segments + 56 * segment_count, sections + 64 * section_count)))
        put(module, "P", len(self.modules))

    def ModuleGetFunction(self, function, module, name):
        symbol, image = ctypes.string_at(name), self.modules[module - 1]
        assert symbol + b"\0" in image
        self.functions.append(SimpleNamespace(symbol=symbol.decode(), image=image, settings={}))
        put(function, "P", len(self.functions))

    def MemAlloc(self, pointer, size):
        if self.captures and self.mode != RELAXED:
            return UNSUPPORTED_IN_CAPTURE
        assert size
        return put(pointer, "P", self.allocate(size))

    def MemAllocAsync(self, pointer, size, stream):
        return UNSUPPORTED_IN_CAPTURE if stream in self.captures else self.MemAlloc(pointer, size)

    def MemFree(self, address):
        del self.blocks[address]

    def MemFreeAsync(self, address):
        del self.blocks[address]

    def MemsetD8Async(self, address, value, size, stream):
        self.bytes_at(address, size)[:] = value & 0xFF
        self.fills.append((address, stream))

    def MemcpyHtoDAsync(self, to, source, size):
        ctypes.memmove(self.bytes_at(to, size).ctypes.data, source, size)

    def MemcpyDtoHAsync(self, to, source, size):
        ctypes.memmove(to, self.bytes_at(source, size).ctypes.data, size)

    def MemcpyDtoDAsync(self, to, source, size):
        self.bytes_at(to, size)[:] = self.bytes_at(source, size)

    def StreamSynchronize(self, stream):
        return UNSUPPORTED_IN_CAPTURE * (stream in self.captures)

    def CtxSynchronize(self):
        return UNSUPPORTED_IN_CAPTURE * bool(self.captures)

    def StreamCreate(self, stream):
        put(stream, "P", 0x5000)

    def StreamDestroy(self):
        pass

    def StreamBeginCapture(self, stream):
        self.begin_capture(stream)

    def StreamEndCapture(self, stream, graph):
        put(graph, "P", self.captures.pop(stream))

    def StreamIsCapturing(self, stream, status):
        put(status, "i", stream in self.captures)

    def StreamGetCaptureInfo(self, stream, status, identifier, graph):
        put(status, "i", stream in self.captures)
        put(identifier, "Q", self.captures[stream])
        put(graph, "P", self.captures[stream])

    def ThreadExchangeStreamCaptureMode(self, mode):
        previous, (self.mode,) = self.mode, get(mode, "i")
        put(mode, "i", previous)

    def UserObjectCreate(self, token, pointer, destroy, references, flags):
        assert (references & LOW, flags & LOW) == (1, 1)
        self.user_objects.append((pointer, destroy))
        put(token, "P", len(self.user_objects))

    def GraphRetainUserObject(self, graph, token):
        self.graph_objects.setdefault(graph, []).append(self.user_objects[token - 1])

    def GraphInstantiateWithFlags(self, executable, graph):
        self.executables.add(graph)
        put(executable, "P", graph)

    def GraphLaunch(self, executable, stream):
        assert executable in self.executables
        assert stream not in self.captures
        self.replayed.append((executable, stream))

    def GraphExecDestroy(self, executable):
        self.executables.remove(executable)

    def GraphDestroy(self, graph):
        if graph in self.graph_objects:
            self.destroy_graph(graph)

    def EventCreate(self, event):
        put(event, "P", 0x6000)

    def EventRecord(self):
        pass

    def EventSynchronize(self):
        pass

    def EventDestroy(self):
        pass

    def EventElapsedTime(self, milliseconds):
        put(milliseconds, "f", 1.0)


class Cuda(Driver):
    """Runs nothing: a launch's parameters are only recorded, in the sizes that `parameter_sizes` gives."""

    prefix = "cu"
    context = 0xC0
    words = ctypes.create_string_buffer(b"said the stand-in")
    aliases = {"GraphInstantiate": "GraphInstantiateWithFlags"}  # noqa: RUF012
    extra_source = """
        void *dlopen(const char *, int), *dlsym(void *, const char *);
        int cuGetProcAddress_v2(const char *name, void **function, int version, word flags, int *status) {
            void *self = dlopen("libcuda.so.1", 1);
            *function = dlsym(self, name);
            if (status) *status = !*function;
            return 0;
        }
        int cuGetProcAddress(const char *name, void **function, int version, word flags, int *status) {
            return cuGetProcAddress_v2(name, function, version, flags, status);
        }
    """

    def __init__(self, folder):
        super().__init__(folder / "libcuda.so.1")
        self.current, self.parameter_sizes, self.tensor_maps, self.nodes = 0, {}, [], []

    def execute(self, launch, parameter):
        assert self.current == self.context
        assert launch.shared_bytes <= launch.settings.get(8, 48 * 1024)
        launch.arguments = [parameter(*place) for place in enumerate(self.parameter_sizes.get(launch.symbol, ()))]

    def Init(self):
        pass

    def GetErrorString(self, error, text):
        put(text, "P", ctypes.addressof(self.words))

    def DriverGetVersion(self, version):
        put(version, "i", 13000)

    def DeviceGetCount(self, count):
        put(count, "i", 1)

    def DeviceGet(self, device, index):
        put(device, "i", index & LOW)

    def DeviceGetName(self, name):
        put(name, "14s", b"Stand-in H100")

    def DeviceGetAttribute(self, value, attribute):
        put(value, "i", {16: 132, 75: 9, 76: 0}[attribute & LOW])

    def DevicePrimaryCtxRetain(self, context):
        put(context, "P", self.context)

    def CtxGetCurrent(self, context):
        put(context, "P", self.current)

    def CtxSetCurrent(self, context):
        self.current = context

    def FuncSetAttribute(self, function, attribute, value):
        self.functions[function - 1].settings[attribute & LOW] = value & LOW

    def LaunchKernelEx(self, config, function, parameters, extra):
        assert not extra
        self.record_launch(config, function, parameters)

    def GraphCreate(self, graph):
        self.capture_count += 1
        self.recorded[self.capture_count] = []
        put(graph, "P", self.capture_count)

    def GraphAddKernelNode(self, node, graph, before, count, settings):
        function, *sizes, parameters, extra = get(settings, "P7IPP")
        assert not (count or extra)
        self.run(function, sizes, None, parameters, {})
        self.nodes.append(self.launches.pop())
        self.recorded[graph].append(self.nodes[-1])
        put(node, "P", len(self.nodes))

    def GraphKernelNodeSetAttribute(self, node, kind, value):
        self.nodes[node - 1].attributes[kind & LOW] = get(value, "3I")

    def GraphAddDependencies(self, graph, first, second, edge, count):
        (first,), (second,) = get(first, "P"), get(second, "P")
        assert (count, second) == (1, first + 1)
        if get(edge, "3B") == (1, 0, 1):  # the edge that stands for this attribute of a launch
            self.nodes[second - 1].attributes[6] = (1, 0, 0)

    def TensorMapEncodeTiled(self, out, kind, rank, address, extents, strides, box, steps, weave, swizzle, l2, fill):
        rank &= LOW
        assert out % 64 == 0 == address % 16
        assert get(steps, f"{rank}I") == (1,) * rank
        shape = get(extents, f"{rank}Q"), get(strides, f"{rank - 1}Q"), get(box, f"{rank}I")
        self.tensor_maps.append((kind & LOW, *shape, weave & LOW, swizzle & LOW, l2 & LOW, fill & LOW))
        put(out, "QQ", address, 2**22 - 1)

    def TensorMapReplaceAddress(self, out, address):
        put(out, "Q", address)


class Hip(Driver):
    """Runs each launch on the emulator, taking the listing that `listings` has for the code object that arrived."""

    prefix = "hip"
    words = ctypes.create_string_buffer(b"said the stand-in")
    aliases = {  # noqa: RUF012
        "DeviceSynchronize": "CtxSynchronize",
        "EventCreateWithFlags": "EventCreate",
        "Free": "MemFree",
        "FreeAsync": "MemFreeAsync",
        "Malloc": "MemAlloc",
        "MallocAsync": "MemAllocAsync",
        "StreamCreateWithFlags": "StreamCreate",
        "StreamGetCaptureInfo_v2": "StreamGetCaptureInfo",
    }

    def __init__(self, folder, *targets):
        super().__init__(folder / "lib" / "libamdhip64.so")
        os.environ["ROCM_PATH"] = str(folder)
        self.targets, self.current, self.listings = targets, 0, {}

    def execute(self, launch, parameter):
        from roller import emulator

        kernel, memory = emulator.parse(self.listings[launch.image]), emulator.Memory()
        assert kernel.target == self.targets[self.current]
        mapped = {base: memory.map(block, True, hex(base)) for base, block in self.blocks.items()}
        kernarg = bytearray()
        for index, argument in enumerate(kernel.arguments):
            if argument.kind.startswith("hidden"):
                break
            value = int.from_bytes(parameter(index, argument.size), "little")
            if argument.kind == "global_buffer" and value:
                base = max(base for base in mapped if base <= value)
                value += mapped[base] - base
            kernarg += bytes(argument.offset - len(kernarg)) + value.to_bytes(argument.size, "little")
        cluster = launch.attributes.get(4, 1)
        emulator.launch(kernel, memory, bytes(kernarg), launch.grid, launch.block[0], launch.shared_bytes, cluster)

    def GetErrorString(self):
        return ctypes.addressof(self.words)

    def GetDeviceCount(self, count):
        put(count, "i", len(self.targets))

    def GetDevicePropertiesR0600(self, properties, index):
        put(properties, "256s", b"Stand-in Instinct")
        put(properties + 388, "i", 16)  # multiProcessorCount
        put(properties + 1160, "256s", f"{self.targets[index & LOW]}:sramecc+:xnack-".encode())  # gcnArchName

    def GetDevice(self, index):
        put(index, "i", self.current)

    def SetDevice(self, index):
        self.current = index & LOW

    def ModuleLaunchKernel(self, function, x, y, z, width, height, depth, shared_bytes, stream, parameters, extra):
        assert not extra
        self.run(
            function, [size & LOW for size in (x, y, z, width, height, depth, shared_bytes)], stream, parameters, {}
        )

    def DrvLaunchKernelEx(self, config, function, parameters, extra):
        assert not extra
        self.record_launch(config, function, parameters)
