"""Expressions in LLVM IR that mean the same on every target, so the host can say what a GPU should get."""

import ctypes
import functools
import random

import numpy as np
import pytest

from terrazzo.runtime.jit import loader
from terrazzo.targets.cpu.host import host_target

needs_float16 = pytest.mark.skipif(not host_target().converts_float16, reason="the host has no float16")

POINTS = 128  # Inputs that each expression is given.
LEAVES = 3
INTEGERS = ("i8", "i16", "i32", "i64", "<2 x i16>", "<4 x i8>")
FLOATS = ("half", "float", "double", "<2 x half>", "<2 x float>")
TYPES = (*INTEGERS, *FLOATS)
_DTYPES = {"i8": "u1", "i16": "u2", "i32": "u4", "i64": "u8", "half": "f2", "float": "f4", "double": "f8"}
_TABLE_BYTES = 8 * LEAVES * POINTS

_INTEGER_OPERATIONS = """
    add sub mul and or xor not shl lshr ashr udiv sdiv urem srem smin smax umin umax abs uadd.sat usub.sat
    sadd.sat ssub.sat ctpop ctlz cttz bitreverse fshl fshr select overflow constant narrow high
    convert shuffle
"""
_FLOAT_OPERATIONS = """
    fadd fsub fmul fdiv fneg fabs sqrt fma floor ceil trunc roundeven round minnum maxnum minimum maximum
    ldexp frexp select constant convert shuffle
"""
_INTEGER_TESTS = "eq ne ugt uge ult ule sgt sge slt sle"
_FLOAT_TESTS = "oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno class"


def parts(type):
    """The count of elements, and their type."""
    return (int(type[1]), type[5:-1]) if type[0] == "<" else (1, type)


def dtype_of(type):
    return np.dtype(_DTYPES[parts(type)[1]])


def like(type, element):
    return element if parts(type)[0] == 1 else f"<{parts(type)[0]} x {element}>"


def _suffix(type):
    count, dtype = parts(type)[0], dtype_of(type)
    return f"{f'v{count}' if count > 1 else ''}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def _splat(type, number):
    return f"splat ({parts(type)[1]} {number})" if parts(type)[0] > 1 else str(number)


def inputs(seed):
    """A table of bytes for each type: special values, ordinary ones, and ones of any size."""
    rng, tables = np.random.default_rng(seed), []
    for type in TYPES:
        dtype = dtype_of(type)
        count = _TABLE_BYTES // dtype.itemsize
        anything = rng.integers(0, 256, _TABLE_BYTES, np.uint8).view(dtype)
        if dtype.kind == "f":
            info = np.finfo(dtype)
            special = [0, 0.5, 1, 1.5, 2.5, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
            special = np.array(special, dtype)[rng.integers(0, 11, count)] * rng.choice(
                [-1, 1], count
            ).astype(dtype)
            ordinary = (rng.standard_normal(count) * 4.0 ** rng.integers(-1, 5, count)).astype(dtype)
            anything = np.where(np.isnan(anything), np.nan, anything).astype(dtype)
        else:
            top = 1 << 8 * dtype.itemsize - 1
            special = np.array([0, 1, 2, top - 1, top, 2 * top - 1], dtype)[rng.integers(0, 6, count)]
            ordinary = anything >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
        tables.append(np.choose(rng.integers(0, 3, count), [special, ordinary, anything]).view(np.uint8))
    return np.concatenate(tables)


class Writer:
    """`lines` use %inputs, %results and %point, in address space SPACE. A case stores 64 bits a point."""

    def __init__(self, seed):
        self.random, self.lines, self.cases, self.turn = random.Random(seed), [], [], 0

    def let(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def call(self, type, name, *operands, extra=""):
        arguments = ", ".join(f"{type} {operand}" for operand in operands)
        return self.let(f"call {type} @llvm.{name}.{_suffix(type)}({arguments}{extra})")

    def case(self, type, depth, operation=None):
        first, value = len(self.lines), self.value(type, depth, operation)
        if type in FLOATS:  # NaN has many codes.
            is_nan = self.let(f"fcmp uno {type} {value}, {value}")
            value = self.let(
                f"select {like(type, 'i1')} {is_nan}, {type} {_splat(type, 7.25)}, {type} {value}"
            )
        self.cases.append("\n".join(self.lines[first:]))
        row = self.let(f"getelementptr i64, ptr SPACE %results, i64 {(len(self.cases) - 1) * POINTS}")
        self.lines.append(
            f"store {type} {value}, ptr SPACE {self.let(f'getelementptr i64, ptr SPACE {row}, i32 %point')}"
        )

    def every_operation(self):
        for type in TYPES:
            for operation in (_FLOAT_OPERATIONS if type in FLOATS else _INTEGER_OPERATIONS).split():
                self.case(type, 1, operation)

    def random_expressions(self, count):
        for _ in range(count):
            self.case(self.random.choice([*TYPES, "i32", "i32", "float"]), self.random.choice([2, 2, 3]))

    def leaf(self, type):
        self.turn = (self.turn + 1) % LEAVES
        offset = TYPES.index(type) * _TABLE_BYTES + self.turn * 8 * POINTS
        table = self.let(f"getelementptr i8, ptr SPACE %inputs, i64 {offset}")
        return self.let(
            f"load {type}, ptr SPACE {self.let(f'getelementptr {type}, ptr SPACE {table}, i32 %point')}"
        )

    def value(self, type, depth, operation=None):
        if depth == 0:
            return self.leaf(type)
        operations = (_FLOAT_OPERATIONS if type in FLOATS else _INTEGER_OPERATIONS).split()
        # The simplest operations are those that compilers fuse.
        operation = operation or self.random.choice(
            operations + operations[: 10 if type in INTEGERS else 3] * 2
        )
        if operation == "select":
            test = self.test(type, depth - 1)
            a, b = self.value(type, depth - 1), self.value(type, depth - 1)
            return self.let(f"select {like(type, 'i1')} {test}, {type} {a}, {type} {b}")
        if operation == "convert":
            return self.convert(type, depth - 1)
        if operation == "shuffle":
            return self.shuffle(type, depth - 1)
        build = self.float_operation if type in FLOATS else self.integer_operation
        return build(type, operation, lambda: self.value(type, self.random.randrange(depth)))

    def partner(self, type):
        return self.random.choice([other for other in TYPES if parts(other)[0] == parts(type)[0]])

    def test(self, type, depth):
        type = self.partner(type)
        name, a = (
            self.random.choice((_FLOAT_TESTS if type in FLOATS else _INTEGER_TESTS).split()),
            self.value(type, depth),
        )
        if name == "class":
            classes = self.random.randrange(256) << 2 | self.random.choice([0, 3])
            return self.let(
                f"call {like(type, 'i1')} @llvm.is.fpclass.{_suffix(type)}({type} {a}, i32 {classes})"
            )
        return self.let(
            f"{'fcmp' if type in FLOATS else 'icmp'} {name} {type} {a}, {self.value(type, depth)}"
        )

    def shuffle(self, type, depth):
        count = parts(type)[0]
        if count == 1:
            vectors = [other for other in TYPES if other != type and parts(other)[1] == type]
            if not vectors:
                return self.value(type, depth)
            return self.let(f"extractelement {vectors[0]} {self.value(vectors[0], depth)}, i32 1")
        picks = ", ".join(f"i32 {self.random.randrange(2 * count)}" for _ in range(count))
        a, b = self.value(type, depth), self.value(type, depth)
        return self.let(f"shufflevector {type} {a}, {type} {b}, {like(type, 'i32')} <{picks}>")

    def convert(self, type, depth):
        source, sign = self.partner(type), self.random.choice("su")
        value, growth = self.value(source, depth), dtype_of(type).itemsize - dtype_of(source).itemsize
        if source in FLOATS and type in INTEGERS:
            return self.let(
                f"call {type} @llvm.fpto{sign}i.sat.{_suffix(type)}.{_suffix(source)}({source} {value})"
            )
        if source == type or (parts(type)[1] == "half" and growth == -6):  # Hosts call a library for those.
            return self.leaf(type)
        if type in FLOATS:
            name = f"{sign}itofp" if source in INTEGERS else "fpext" if growth > 0 else "fptrunc"
        else:
            name = "trunc" if growth < 0 else {"s": "sext", "u": "zext"}[sign]
        return self.let(f"{name} {source} {value} to {type}")

    def integer_operation(self, type, name, operand):
        bits, a = 8 * dtype_of(type).itemsize, operand()
        if name in ("add", "sub", "mul", "and", "or", "xor"):
            return self.let(f"{name} {type} {a}, {operand()}")
        if name == "not":
            return self.let(f"xor {type} {a}, {_splat(type, -1)}")
        if name in ("shl", "lshr", "ashr"):
            if self.random.random() < 0.5:
                return self.let(
                    f"{name} {type} {a}, {_splat(type, self.random.choice([1, 4, bits // 2, bits - 8]))}"
                )
            return self.let(
                f"{name} {type} {a}, {self.let(f'and {type} {operand()}, {_splat(type, bits - 1)}')}"
            )
        if name in ("udiv", "sdiv", "urem", "srem"):
            b = operand()
            is_unsafe = self.let(
                f"icmp ult {type} {self.let(f'add {type} {b}, {_splat(type, 1)}')}, {_splat(type, 2)}"
            )
            b = self.let(f"select {like(type, 'i1')} {is_unsafe}, {type} {_splat(type, 7)}, {type} {b}")
            return self.let(f"{name} {type} {a}, {b}")
        if name == "constant":
            number = self.random.choice(
                [self.random.randint(-17, 65), self.random.getrandbits(min(bits, 33))]
            )
            number = (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
            return self.let(
                f"{self.random.choice(['add', 'mul', 'and', 'or', 'xor'])} {type} {a}, {_splat(type, number)}"
            )
        if name == "narrow":
            spare = _splat(type, self.random.choice([bits // 4, bits // 2, bits * 3 // 4]))
            shift = self.random.choice(["ashr", "lshr"])
            return self.let(f"{shift} {type} {self.let(f'shl {type} {a}, {spare}')}, {spare}")
        if name == "high":
            wide, extension = like(type, f"i{2 * bits}"), self.random.choice(["sext", "zext"])
            a, b = (self.let(f"{extension} {type} {each} to {wide}") for each in (a, operand()))
            product = self.let(f"lshr {wide} {self.let(f'mul {wide} {a}, {b}')}, {_splat(wide, bits)}")
            return self.let(f"trunc {wide} {product} to {type}")
        if name == "overflow":
            pair, name = (
                f"{{{type}, {like(type, 'i1')}}}",
                self.random.choice(["uadd", "usub", "sadd", "ssub"]),
            )
            both = self.let(
                f"call {pair} @llvm.{name}.with.overflow.{_suffix(type)}({type} {a}, {type} {operand()})"
            )
            carry = self.let(
                f"zext {like(type, 'i1')} {self.let(f'extractvalue {pair} {both}, 1')} to {type}"
            )
            return self.let(f"add {type} {self.let(f'extractvalue {pair} {both}, 0')}, {carry}")
        if name in ("abs", "ctlz", "cttz"):
            return self.call(type, name, a, extra=", i1 false")
        return self.call(
            type,
            name,
            a,
            *(operand() for _ in range({"ctpop": 0, "bitreverse": 0}.get(name, 1 + ("fsh" in name)))),
        )

    def float_operation(self, type, name, operand):
        a = operand()
        if name in ("fadd", "fsub", "fmul", "fdiv"):
            return self.let(f"{name} {type} {a}, {operand()}")
        if name == "fneg":
            return self.let(f"fneg {type} {a}")
        if name == "constant":
            number = _splat(type, self.random.choice([0.5, -1.0, 2.0, 4.0, 3.0, -0.375]))
            return self.let(f"{self.random.choice(['fadd', 'fmul'])} {type} {a}, {number}")
        if name in ("minnum", "maxnum"):  # Either zero may win.
            return self.let(f"fadd {type} {self.call(type, name, a, operand())}, {_splat(type, 0.0)}")
        if name in ("ldexp", "frexp") and parts(type)[0] > 1:
            return a
        if name == "ldexp":
            power = self.let(f"ashr i32 {self.leaf('i32')}, {self.random.choice([20, 26])}")
            return self.let(f"call {type} @llvm.ldexp.{_suffix(type)}.i32({type} {a}, i32 {power})")
        if name == "frexp":
            both = self.let(f"call {{{type}, i32}} @llvm.frexp.{_suffix(type)}.i32({type} {a})")
            mantissa, power = (self.let(f"extractvalue {{{type}, i32}} {both}, {at}") for at in (0, 1))
            return self.let(f"fadd {type} {mantissa}, {self.let(f'sitofp i32 {power} to {type}')}")
        if name == "fma" and parts(type)[1] == "half":  # Hosts call a library for it.
            return a
        return self.call(
            type, name, a, *(operand() for _ in range({"fma": 2, "minimum": 1, "maximum": 1}.get(name, 0)))
        )

    def _function(self, header, space, *first_lines):
        body = "\n".join([*first_lines, *self.lines]).replace("SPACE", space)
        return f"{header} {{\n{body}\nret void\n}}"

    def for_host(self):
        header = "define void @point(ptr %inputs, ptr %results, i32 %point)"
        return self._function(header, "")

    def for_gpu(self, is_uniform):
        """A point for each workgroup gives scalar instructions, and one for each thread vector ones."""
        space = "addrspace(1)"
        header = (
            f"define amdgpu_kernel void @kernel(ptr {space} noalias %inputs, ptr {space} noalias %results)"
        )
        point = f"%point = call i32 @llvm.amdgcn.{'workgroup' if is_uniform else 'workitem'}.id.x()"
        return self._function(header, space, point)

    def for_ptx(self):
        header = "define ptx_kernel void @kernel(ptr noalias %inputs, ptr noalias %results)"
        return self._function(header, "", "%point = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()")

    def mismatches(self, got, expected):
        return "\n\n".join(
            f"{self.cases[case]}\nat {point}: {got[case, point]:#x}, not {expected[case, point]:#x}"
            for case, point in dict(np.argwhere(got != expected).tolist()).items()
        )


@functools.cache
def program(seed):
    """Seed 0 has every operation on its own."""
    writer = Writer(seed)
    writer.every_operation() if seed == 0 else writer.random_expressions(120)
    tables, expected = inputs(seed), np.zeros((len(writer.cases), POINTS), np.uint64)
    _, (address,) = loader.build(writer.for_host(), host_target().machine, ["point"])
    on_host = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)(address)
    for point in range(POINTS):
        on_host(tables.ctypes.data, expected.ctypes.data, point)
    return writer, tables, expected
