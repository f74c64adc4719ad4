"""Random straight-line LLVM IR, and what the CPU computes for it."""

import ctypes
import functools
import random

import llvmlite.binding as llvm
import numpy as np

BITS = {"i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}
INTEGERS, FLOATS = ("i8", "i16", "i32", "i32", "i64"), ("half", "float", "float", "double")
INTEGER_TESTS = [f"icmp {name}" for name in ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"]]
FLOAT_PREDICATES = ("oeq", "one", "olt", "ole", "ogt", "oge", "ord", "uno", "une", "ult", "uge", "ueq")
FLOAT_TESTS = [f"fcmp {name}" for name in FLOAT_PREDICATES]
INTEGER_STEPS = ("plain", "fused", "shift", "divide", "minmax", "count", "funnel", "resize", "convert", "select")
INPUT_BYTES, SLOT_BYTES = 64, 16


class Program:
    """Reads from %source and writes each result to a slot of %target. No operation is undefined for any input."""

    def __init__(self, seed, length):
        self.random, self.lines, self.values, self.results = random.Random(seed), [], {}, []
        for _ in range(length):
            self.width = self.random.choice((1, 1, 1, 2))
            kind = self.random.choice(INTEGERS + FLOATS)
            value = self.integer_step(kind) if kind in INTEGERS else self.float_step(kind)
            self.values.setdefault(self.type(kind), []).append(value)
            slot = self.emit(f"getelementptr i8, POINTER %target, i32 {SLOT_BYTES * len(self.results)}")
            self.lines.append(f"store {self.type(kind)} {value}, POINTER {slot}, align 16")
            self.results.append((kind, value))

    def text(self, pointer):
        return "\n".join(self.lines).replace("POINTER", pointer)

    def type(self, kind):
        return kind if self.width == 1 else f"<{self.width} x {kind}>"

    def emit(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def constant(self, kind, value):
        return str(value) if self.width == 1 else f"splat ({kind} {value})"

    def call(self, name, kind, *arguments, extra=""):
        listed = ", ".join(f"{self.type(kind)} {argument}" for argument in arguments)
        return self.emit(f"call {self.type(kind)} @llvm.{name}({listed}{extra})")

    def pick(self, kind, constant=0.0):
        choose, known = self.random, self.values.setdefault(self.type(kind), [])
        if choose.random() < constant:
            choices = (1, 3, 4, 7, 8, 16, 24, 63, 100, -1, -16, -77, 255, 0xFFFF, 0xFF00FF, 0x12345678)
            if kind in FLOATS:
                return self.constant(kind, choose.choice((0.5, 1.0, -2.0, 4.0, 3.0, -0.375, 448.0)))
            return self.constant(kind, choose.choice(choices) % 2 ** BITS[kind])
        if len(known) < 2 or choose.random() < 0.3:
            size = BITS[kind] * self.width // 8
            address = self.emit(f"getelementptr i8, POINTER %source, i32 {choose.randrange(0, INPUT_BYTES, size)}")
            known.append(self.emit(f"load {self.type(kind)}, POINTER {address}, align {size}"))
            return known[-1]
        return choose.choice(known[-6:])

    def binary(self, name, kind, a, b):
        return self.emit(f"{name} {self.type(kind)} {a}, {b}")

    def select(self, kind):
        compared = self.random.choice(INTEGERS + FLOATS)
        name = self.random.choice(INTEGER_TESTS if compared in INTEGERS else FLOAT_TESTS)
        condition = self.binary(name, compared, self.pick(compared), self.pick(compared, 0.4))
        a, b = self.pick(kind), self.pick(kind, 0.3)
        return self.emit(f"select {self.type('i1')} {condition}, {self.type(kind)} {a}, {self.type(kind)} {b}")

    def integer_step(self, kind):
        choose, bits = self.random.choice, BITS[kind]
        a, b = self.pick(kind), self.pick(kind, 0.4)
        match choose(INTEGER_STEPS):
            case "plain":
                return self.binary(choose(("add", "sub", "mul", "and", "or", "xor")), kind, a, b)
            case "fused":
                first = self.binary(choose(("add", "mul", "and", "or", "xor")), kind, a, b)
                return self.binary(choose(("add", "and", "or", "xor")), kind, first, self.pick(kind, 0.2))
            case "shift":
                count = self.binary("and", kind, b, self.constant(kind, bits - 1))
                shifted = self.binary(choose(("shl", "lshr", "ashr")), kind, a, count)
                return self.binary(choose(("and", "or", "add")), kind, shifted, self.pick(kind, 0.7))
            case "divide":
                halved = self.binary("lshr", kind, b, self.constant(kind, choose((1, bits // 2))))
                divisor = self.binary("or", kind, halved, self.constant(kind, 1))
                return self.binary(choose(("udiv", "urem", "sdiv", "srem")), kind, a, divisor)
            case "minmax":
                name = choose(["smin", "smax", "umin", "umax", "uadd.sat", "usub.sat", "sadd.sat", "ssub.sat"])
                return self.call(
                    choose(("smin", "umin", "umax")), kind, self.call(name, kind, a, b), self.pick(kind, 0.5)
                )
            case "count":
                name = choose(("ctpop", "bitreverse", "ctlz", "cttz", "abs") + ("bswap",) * (bits > 8))
                return self.call(name, kind, a, extra=", i1 false" * (name in ("ctlz", "cttz", "abs")))
            case "funnel":
                return self.call(choose(("fshl", "fshr")), kind, a, self.pick(kind), b)
            case "resize":
                other = choose([each for each in INTEGERS if each != kind])
                name = "trunc" if BITS[other] > bits else choose(("zext", "sext"))
                resized = self.emit(f"{name} {self.type(other)} {self.pick(other)} to {self.type(kind)}")
                return self.binary(choose(("add", "mul", "or")), kind, resized, b)
            case "convert":
                other = choose(("float", "double"))
                name = choose(("fptosi.sat", "fptoui.sat"))
                return self.emit(f"call {self.type(kind)} @llvm.{name}({self.type(other)} {self.pick(other)})")
        return self.select(kind)

    def float_step(self, kind):
        choose = self.random.choice
        a, b = self.pick(kind), self.pick(kind, 0.3)
        match choose(["plain", "plain", "signs", "fma", "round", "minmax", "resize", "convert", "select"]):
            case "plain":
                return self.binary(choose(("fadd", "fsub", "fmul", "fdiv")), kind, a, b)
            case "signs":
                negated = self.emit(f"fneg {self.type(kind)} {a}")
                return self.binary(choose(("fadd", "fmul")), kind, negated, self.call("fabs", kind, b))
            case "fma" if kind != "half":  # x86 rounds a half's twice
                return self.call("fma", kind, a, b, self.pick(kind, 0.3))
            case "round":
                return self.call(choose(("floor", "ceil", "trunc", "roundeven", "sqrt")), kind, a)
            case "minmax":
                return self.call(choose(("minimum", "maximum")), kind, a, b)
            case "resize":
                other = choose(("half", "double")) if kind == "float" else "float"
                name = "fptrunc" if BITS[other] > BITS[kind] else "fpext"
                # LLVM turns a product that is narrowed to half into a multiply-add of +0, which loses a -0.
                value = self.binary("fadd", other, self.pick(other), self.pick(other, 0.5))
                return self.emit(f"{name} {self.type(other)} {value} to {self.type(kind)}")
            case "convert":
                other = choose(("i8", "i16") if kind == "half" else INTEGERS)
                return self.emit(
                    f"{choose(('sitofp', 'uitofp'))} {self.type(other)} {self.pick(other)} to {self.type(kind)}"
                )
        return self.select(kind)

    def on_cpu(self, inputs):
        """One row of slots for each row of inputs."""
        module = llvm.parse_assembly(f"define void @f(ptr %source, ptr %target) {{\n{self.text('ptr')}\nret void\n}}")
        engine = llvm.create_mcjit_compiler(module, _host().create_target_machine(opt=0, **_host_cpu()))
        engine.finalize_object()
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address("f"))
        outputs = np.zeros((len(inputs), len(self.results), SLOT_BYTES), np.uint8)
        for source, target in zip(inputs, outputs, strict=True):
            function(source.ctypes.data, target.ctypes.data)
        return outputs

    def first_difference(self, got, expected):
        """The line whose result differs first, or None. All NaNs count as equal."""
        for slot, (kind, name) in enumerate(self.results):
            a, b = (each[:, slot].view(f"u{BITS[kind] // 8}") for each in (got, expected))
            different = a != b
            if kind in FLOATS:
                different &= ~(np.isnan(a.view(f"f{a.itemsize}")) & np.isnan(b.view(f"f{a.itemsize}")))
            if different.any():
                return f"{self.lines[int(name[2:])]}: {a[different][0]:#x}, not {b[different][0]:#x}"
        return None


@functools.cache
def _host():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple()


def _host_cpu():
    return {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}


def random_inputs(seed, count):
    """Random bits, mixed with small integers, ordinary floats and edge cases."""
    generator, shape = np.random.default_rng(seed), (count, INPUT_BYTES // 4)
    edges = np.array([0, 1, 2**31, 2**31 - 1, 2**32 - 1, 0x7F800000, 0xFF800000, 0x7C00FC00, 0x3F800000], np.uint32)
    kinds = [
        generator.integers(0, 2**32, shape, np.uint32),
        generator.integers(-40, 40, shape).astype(np.uint32),
        generator.normal(0, 100, shape).astype(np.float32).view(np.uint32),
        generator.choice(edges, shape),
    ]
    return np.choose(generator.integers(0, 4, shape), kinds)
