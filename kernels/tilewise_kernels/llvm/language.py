"""A small vector language. A kernel's Python function runs once, and each operation in it writes a line of LLVM IR."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

type Operand = Value | float

NO_MEMORY = 2**62  # in the threads' counter, where it also ends their loop

_STORED = {
    torch.float32: "float",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
}
_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "bfloat": 16, "float": 32}


class Target(NamedTuple):
    lanes: int  # float32 values in a register
    registers: int
    pairs: bool  # it has instructions for bfloat16, one of which multiplies pairs and adds them to float32


def _operator(integer: str, real: str = "", result: str | None = None) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.beside(other)
        operation = real if self.element == "float" else integer
        return self.code.emit(result or self.element, left.lanes, f"{operation} {left}, {right.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of any length. LLVM cuts a long vector into the processor's registers."""

    code: "Code"
    element: str  # "float", or an integer type such as "i64"
    lanes: int  # 0 for a scalar
    name: str

    __add__ = __radd__ = _operator("add", "fadd contract")
    __sub__ = _operator("sub", "fsub contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt", "i1")
    __gt__ = _operator("icmp sgt", "fcmp ogt", "i1")
    equals = _operator("icmp eq", "fcmp oeq", "i1")

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def beside(self, other: Operand) -> tuple["Value", "Value"]:
        """Both, with one type: a number takes this one's element, and a scalar is repeated."""
        other = other if isinstance(other, Value) else self.code.constant(other, self.element)
        lanes = self.lanes or other.lanes
        return self.repeat(lanes), other.repeat(lanes)

    def repeat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        first = self.code.emit(self.element, 1, f"insertelement <1 x {self.element}> poison, {self}, i32 0")
        return first.pick([0] * lanes)

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes, of this vector followed by `other`."""
        mask = self.code.vector(lanes, "i32")
        return self.code.emit(self.element, len(lanes), f"shufflevector {self}, {other or self}, {mask}")

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        chosen, other = self.beside(otherwise)
        return self.code.emit(self.element, chosen.lanes, f"select {condition}, {chosen}, {other}")

    def at_least(self, other: Operand) -> "Value":
        """A NaN in this value stays."""
        own, other = self.beside(other)
        return other.where(own < other, own)

    def at_most(self, other: Operand) -> "Value":
        own, other = self.beside(other)
        return other.where(own > other, own)

    def cast(self, operation: str, element: str) -> "Value":
        """By one of LLVM's conversions: zext, sext, trunc, fptrunc, sitofp, fptosi or bitcast."""
        lanes = self.lanes * _BITS[self.element] // _BITS[element] if operation == "bitcast" else self.lanes
        target = Value(self.code, element, lanes, "")
        return self.code.emit(element, lanes, f"{operation} {self} to {target.type}")

    def rounded(self) -> "Value":
        """The bits of the nearest bfloat16."""
        if self.code.target.pairs and self.lanes and self.lanes % 8 == 0:
            return self.cast("fptrunc", "bfloat").cast("bitcast", "i16")
        bits = self.cast("bitcast", "i32")
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return nearest.where(self.equals(self), 0x7FC0).cast("trunc", "i16")

    def apply(self, function: str) -> "Value":
        """One of LLVM's functions of one float, such as sqrt, fabs or roundeven."""
        return self.code.call(self, f"llvm.{function}.{f'v{self.lanes}' if self.lanes else ''}f32", self)

    def sum(self) -> "Value":
        if self.element == "i32":
            return self.code.call(self.code.constant(0, "i32"), f"llvm.vector.reduce.add.v{self.lanes}i32", self)
        zero = self.code.constant(-0.0, "float")
        return self.code.call(zero, f"llvm.vector.reduce.fadd.v{self.lanes}f32", zero, self, flags="reassoc")

    def any(self) -> "Value":
        return self.code.call(self.code.constant(0, "i1"), f"llvm.vector.reduce.or.v{self.lanes}i1", self)

    def max(self) -> "Value":
        name = f"fmax.v{self.lanes}f32" if self.element == "float" else f"smax.v{self.lanes}{self.element}"
        return self.code.call(self.code.constant(0, self.element), f"llvm.vector.reduce.{name}", self)


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count elements. bfloat16 is widened to float32 on loading and rounded on storing."""

    address: Value
    dtype: torch.dtype

    def __add__(self, offset: "Value | int") -> "Pointer":
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        line = f"getelementptr {_STORED[self.dtype]}, {self.address}, {index}"
        return Pointer(self.address.code.emit("ptr", 0, line), self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.address, dtype)

    def load(self, lanes: int = 0) -> Value:
        code, element = self.address.code, _STORED[self.dtype]
        value = code.emit(element, lanes, f"load {Value(code, element, lanes, '').type}, {self.address}, align 1")
        return (value.cast("zext", "i32") << 16).cast("bitcast", "float") if self.dtype == torch.bfloat16 else value

    def store(self, value: Value) -> None:
        value = value.rounded() if self.dtype == torch.bfloat16 else value
        self.address.code.lines.append(f"store {value}, {self.address}, align 1")

    def copy_from(self, source: "Pointer", count: Value) -> None:
        self.address.code.call(self.address, "memcpy", self.address, source.address, count * self.dtype.itemsize)

    def given(self) -> Value:
        """Whether it is not null."""
        return self.address.code.emit("i1", 0, f"icmp ne {self.address}, null")

    def prefetch(self, level: int = 1) -> None:
        code = self.address.code
        code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        code.lines.append(f"call void @llvm.prefetch.p0({self.address}, i32 0, i32 {4 - level}, i32 1)")


type RowAt = Callable[[Value], Pointer]


class Variable:
    """A value that changes in a loop. It ends up in registers."""

    def __init__(self, initial: Value) -> None:
        self._like, self._slot = initial, initial.code.reserve(initial.type)
        self.set(initial)

    def get(self) -> Value:
        like = self._like
        return like.code.emit(like.element, like.lanes, f"load {like.type}, {self._slot}")

    def set(self, value: Value) -> None:
        value.code.lines.append(f"store {value}, {self._slot}")


class Code:
    """The body of a kernel, which every thread runs.

    Its first argument is `rows`, how much there is to do. The others are declared in the order that they are passed.
    In its frame they follow a counter that the threads share, which starts at 0.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.reserved: list[str] = []
        self.declarations: set[str] = set()
        self._names = self.arguments = 0
        self._frame = Pointer(Value(self, "ptr", 0, "%frame"), torch.int64)
        self.rows = self.integer()

    def emit(self, element: str, lanes: int, line: str) -> Value:
        value = Value(self, element, lanes, f"%{self._name()}")
        self.lines.append(f"{value.name} = {line}")
        return value

    def call(self, like: Value, function: str, *arguments: Value, flags: str = "") -> Value:
        self.declarations.add(f"declare {like.type} @{function}({', '.join(each.type for each in arguments)})")
        line = f"call {flags} {like.type} @{function}({', '.join(map(str, arguments))})"
        return self.emit(like.element, like.lanes, line)

    def run(self, address: Value, *arguments: Pointer) -> None:
        """Calls the function there, which returns nothing."""
        function = self.emit("ptr", 0, f"inttoptr {address} to ptr")
        self.lines.append(f"call void {function.name}({', '.join(str(each.address) for each in arguments)})")

    def constant(self, number: float, element: str = "float", lanes: int = 0) -> Value:
        # LLVM writes a float as the bits of the double that equals it.
        real = element == "float" and struct.pack(">d", *struct.unpack("f", struct.pack("f", number)))
        return Value(self, element, 0, f"0x{real.hex()}" if real else str(int(number))).repeat(lanes)

    def vector(self, numbers: Iterable[float], element: str = "float") -> Value:
        lanes = [str(self.constant(number, element)) for number in numbers]
        return Value(self, element, len(lanes), f"<{', '.join(lanes)}>")

    def integer(self) -> Value:
        self.arguments += 1
        return (self._frame + self.arguments).load()

    def tensor(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.emit("ptr", 0, f"inttoptr {self.integer()} to ptr"), dtype)

    def reserve(self, type_: str) -> Value:
        slot = Value(self, "ptr", 0, f"%{self._name()}")
        self.reserved.append(f"{slot.name} = alloca {type_}, align 64")
        return slot

    def buffer(self, length: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """On the thread's stack."""
        return Pointer(self.reserve(f"[{length} x {_STORED[dtype]}]"), dtype)

    @contextmanager
    def heap(self, length: Value) -> Iterator[Pointer]:
        """float32 memory of the thread's own, too large for its stack. If there is none, all threads give up."""
        line = self.constant(64, "i64")
        size = (length // 16 + 1) * 64
        memory = Pointer(self.call(self._frame.address, "aligned_alloc", line, size), torch.float32)
        with self.when(memory.given().equals(0)):
            self.emit("i64", 0, f"atomicrmw or {self._frame.address}, i64 {NO_MEMORY} monotonic")
        with self.when(memory.given()):
            yield memory
            self.declarations.add("declare void @free(ptr)")
            self.lines.append(f"call void @free({memory.address})")

    def range(self, stop: "Value | int", step: int = 1) -> Iterator[Value]:
        """A loop at run time. The Python loop over it has one turn."""
        counter = Variable(self.constant(0, "i64"))
        for index in self._while_below(counter.get, stop):
            yield index
            counter.set(index + step)

    def shared_range(self, stop: "Value | int") -> Iterator[Value]:
        """A loop in which each turn goes to whichever thread is free. A kernel has at most one."""
        take = f"atomicrmw add {self._frame.address}, i64 1 monotonic"
        return self._while_below(lambda: self.emit("i64", 0, take), stop)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._name(), self._name()
        self.lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def _while_below(self, next_index: Callable[[], Value], stop: "Value | int") -> Iterator[Value]:
        top, inside, after = self._name(), self._name(), self._name()
        self.lines += [f"br label %{top}", f"{top}:"]
        index = next_index()
        condition = index < stop
        self.lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield index
        self.lines += [f"br label %{top}", f"{after}:"]

    def _name(self) -> str:
        self._names += 1
        return f"n{self._names}"
