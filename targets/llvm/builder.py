"""A small writer of LLVM IR text.

Writing text directly is several times faster than building `llvmlite.ir` objects, which matters
when every tuning trial is a compilation. An `SSAValue` overloads Python's operators, so that
numerical code reads as formulas; a Python number takes the type of the value that it meets.

>>> f = Module().define("relu", Type("i32", 4), [Type("i32", 4)])
>>> [x] = f.parameters
>>> f.ret((x > 0).select(x, 0))
>>> print(f)
define <4 x i32> @relu(<4 x i32> %p0) nounwind  {
entry:
  %v0 = icmp sgt <4 x i32> %p0, splat (i32 0)
  %v1 = select <4 x i1> %v0, <4 x i32> %p0, <4 x i32> splat (i32 0)
  ret <4 x i32> %v1
}

The instructions are those of the LLVM Language Reference, https://llvm.org/docs/LangRef.html.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
# Innermost loops start on a cache line. A short one that straddles two can take half as long again.
_ALIGNED_LOOP = '!0 = distinct !{!0, !{!"llvm.loop.align", i32 64}}'


class Type(NamedTuple):
    """A scalar type, or a vector of more than one lane."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return _spelled(self)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an overloaded intrinsic."""
        element = f"f{self.bits}" if self.is_float else self.element.replace("ptr", "p0")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def of(self, element: str) -> Type:
        """As many lanes of another element type."""
        return Type(element, self.lanes)


@functools.lru_cache(maxsize=1 << 10)
def _spelled(type: Type) -> str:
    return type.element if type.lanes == 1 else f"<{type.lanes} x {type.element}>"


VOID, I1, I32, I64, PTR = map(Type, ("void", "i1", "i32", "i64", "ptr"))


def _operator(
    method: Callable[[SSAValue, str, Operand], SSAValue], if_integer: str = "", if_float: str = ""
) -> Callable[[SSAValue, Operand], SSAValue]:
    return lambda a, b: method(a, if_float if a.type.is_float else if_integer, b)


@dataclass(slots=True, eq=False)
class SSAValue:
    """A register or a constant. Integer comparisons and `>>` are signed."""

    function: Function
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{_spelled(self.type)} {self.name}"

    def like(self, other: Operand) -> SSAValue:
        """`other`, as a constant of this value's type if it is a Python number."""
        return other if isinstance(other, SSAValue) else self.function.constant(self.type, other)

    def binary(self, opcode: str, other: Operand) -> SSAValue:
        return self.function.emit(self.type, f"{opcode} {self}, {self.like(other).name}")

    def compare(self, predicate: str, other: Operand) -> SSAValue:
        opcode = "fcmp" if self.type.is_float else "icmp"
        text = f"{opcode} {predicate} {self}, {self.like(other).name}"
        return self.function.emit(self.type.of("i1"), text)

    def convert(self, opcode: str, element: str) -> SSAValue:
        """Apply a conversion such as `sitofp` or `bitcast` to each lane."""
        result = self.type.of(element)
        return self.function.emit(result, f"{opcode} {self} to {result}")

    def view(self, element: str) -> SSAValue:
        """The same bits, in lanes of any width."""
        result = Type(element, self.type.lanes * self.type.bits // Type(element).bits)
        return self.function.emit(result, f"bitcast {self} to {result}")

    def intrinsic(self, name: str, *others: Operand) -> SSAValue:
        """Call `llvm.<name>`, whose operands and result all have this value's type."""
        operands = [self, *map(self.like, others)]
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", *operands)

    def select(self, if_true: Operand, if_false: Operand) -> SSAValue:
        """Choose by this condition. At least one of the two choices is an `SSAValue`."""
        model = if_true if isinstance(if_true, SSAValue) else if_false
        assert isinstance(model, SSAValue)
        text = f"select {self}, {model.like(if_true)}, {model.like(if_false)}"
        return self.function.emit(model.type, text)

    def shuffle(self, picks: Sequence[int], other: SSAValue | None = None) -> SSAValue:
        """The chosen lanes of this vector followed by `other`."""
        mask = self.function.vector("i32", picks)
        text = f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}"
        return self.function.emit(Type(self.type.element, len(picks)), text)

    def lane(self, position: int) -> SSAValue:
        return self.function.emit(Type(self.type.element), f"extractelement {self}, i32 {position}")

    def broadcast(self, lanes: int) -> SSAValue:
        """A scalar repeated in every lane; a value that is wide enough already, unchanged."""
        if self.type.lanes == lanes:
            return self
        f, wide = self.function, Type(self.type.element, lanes)
        if not self.name.startswith(("%", "@")):
            return SSAValue(f, wide, f"splat ({self})")
        if (key := (self.name, wide)) not in f.in_this_block:
            first = f.emit(wide, f"insertelement {wide} poison, {self}, i32 0")
            mask = f"{wide.of('i32')} zeroinitializer"
            f.in_this_block[key] = f.emit(wide, f"shufflevector {first}, {wide} poison, {mask}")
        return f.in_this_block[key]

    def __rsub__(self, other: float) -> SSAValue:
        return self.like(other) - self

    def __neg__(self) -> SSAValue:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> SSAValue:
        return self ^ -1

    __add__ = _operator(binary, "add", "fadd")
    __sub__ = _operator(binary, "sub", "fsub")
    __mul__ = _operator(binary, "mul", "fmul")
    __truediv__ = _operator(binary, if_float="fdiv")
    __and__ = _operator(binary, "and")
    __or__ = _operator(binary, "or")
    __xor__ = _operator(binary, "xor")
    __lshift__ = _operator(binary, "shl")
    __rshift__ = _operator(binary, "ashr")
    __lt__ = _operator(compare, "slt", "olt")
    __le__ = _operator(compare, "sle", "ole")
    __gt__ = _operator(compare, "sgt", "ogt")
    __ge__ = _operator(compare, "sge", "oge")


Operand = SSAValue | float


@functools.lru_cache(maxsize=1 << 12)
def _integer(element: str, number: int) -> str:
    half_range = 1 << (Type(element).bits - 1)
    return str((number + half_range) % (2 * half_range) - half_range)


def _literal(element: str, number: float) -> str:
    if element not in _FLOAT_BITS:
        return _integer(element, int(number))
    # LLVM spells every float as the bits of the double that equals it.
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


class Function:
    """One function, written from top to bottom."""

    def __init__(self, module: Module, name: str, header: str, parameters: Sequence[Type]) -> None:
        self.module = module
        self.name = name
        self.parameters = [SSAValue(self, type, f"%p{n}") for n, type in enumerate(parameters)]
        # Unrolled code asks for the same values again and again, and LLVM is slow to find that out.
        self.in_this_block: dict[Hashable, SSAValue] = {}
        self._header = header
        self._allocations: list[str] = []
        self._locals: dict[str, SSAValue] = {}
        self._on_return: list[Callable[[], object]] = []
        self._lines: list[str] = []
        self.block = "entry"
        self._last_loop: str | None = None
        self._serial = itertools.count()

    def __str__(self) -> str:
        return "\n".join([f"{self._header} {{", "entry:", *self._allocations, *self._lines, "}"])

    def constant(self, type: Type, number: float) -> SSAValue:
        text = _literal(type.element, number)
        return SSAValue(self, type, text if type.lanes == 1 else f"splat ({type.element} {text})")

    def vector(self, element: str, numbers: Sequence[float]) -> SSAValue:
        """A constant with its own number in each lane."""
        lanes = ", ".join([f"{element} {_literal(element, number)}" for number in numbers])
        return SSAValue(self, Type(element, len(numbers)), f"<{lanes}>")

    def pack(self, scalars: Sequence[SSAValue]) -> SSAValue:
        """A vector with one scalar in each lane."""
        vector = SSAValue(self, Type(scalars[0].type.element, len(scalars)), "poison")
        for n, scalar in enumerate(scalars):
            vector = self.emit(vector.type, f"insertelement {vector}, {scalar}, i32 {n}")
        return vector

    def emit(self, type: Type, instruction: str) -> SSAValue:
        """Append an instruction that gives a result of `type`, which may be `VOID`."""
        name = f"%v{next(self._serial)}"
        self._lines.append(f"  {instruction}" if type == VOID else f"  {name} = {instruction}")
        return SSAValue(self, type, name)

    def call(self, result: Type, name: str, *arguments: SSAValue) -> SSAValue:
        self.module.declare(name, result, [argument.type for argument in arguments])
        return self.emit(result, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def allocate(self, size: int) -> SSAValue:
        """`size` bytes of stack, aligned to a cache line."""
        name = f"%v{next(self._serial)}"
        self._allocations.append(f"  {name} = alloca [{size} x i8], align 64")
        return SSAValue(self, PTR, name)

    def local(self, key: str, on_return: Callable[[], object]) -> SSAValue:
        """The address of an `i32` that starts as 0. The function ends with `on_return`."""
        if key not in self._locals:
            self._locals[key] = self.allocate(4)
            self._allocations.append(f"  store i32 0, {self._locals[key]}")
            self._on_return.append(on_return)
        return self._locals[key]

    def variable(self, name: str) -> SSAValue:
        """The address of an `i32` of the module's, which starts as 0."""
        self.module.variables[name] = f"@{name} = internal global i32 0, align 4"
        return SSAValue(self, PTR, f"@{name}")

    def offset(self, pointer: SSAValue, element: str, count: SSAValue | int) -> SSAValue:
        """The address `count` elements on; a vector of counts gives a vector of addresses."""
        count = count if isinstance(count, SSAValue) else self.constant(I64, count)
        result = PTR if count.type.lanes == 1 else count.type.of("ptr")
        return self.emit(result, f"getelementptr {element}, {pointer}, {count}")

    def load(self, type: Type, address: SSAValue, aligned: int | None = None) -> SSAValue:
        return self.emit(type, f"load {type}, {address}, align {aligned or alignment(type)}")

    def store(self, value: SSAValue, address: SSAValue) -> None:
        self.emit(VOID, f"store {value}, {address}, align {alignment(value.type)}")

    def ret(self, value: SSAValue | None = None) -> None:
        for finish in self._on_return:
            finish()
        self.emit(VOID, f"ret {value or VOID}")

    def return_unless(self, condition: SSAValue, value: SSAValue) -> None:
        leave, stay = self._labels("leave", "stay")
        self._jump_if(condition, stay, leave)
        self._begin(leave)
        self.ret(value)
        self._begin(stay)

    @contextmanager
    def loop(self, start: SSAValue, stop: SSAValue) -> Iterator[SSAValue]:
        """`for counter in range(start, stop)` around what the `with` block emits."""
        before, (body, latch, done) = self.block, self._labels("loop", "latch", "done")
        self._jump_if(start < stop, body, done)
        self._begin(body)
        counter = self.emit(I64, f"phi i64 [{start.name}, %{before}], [%{body}.next, %{latch}]")
        self._last_loop = body
        yield counter
        self._jump(latch)
        self._begin(latch)
        self._lines.append(f"  %{body}.next = add nsw {counter}, 1")
        self._jump_if(SSAValue(self, I64, f"%{body}.next") < stop, body, done)
        if self._last_loop == body:  # None began inside it.
            self._lines[-1] += ", !llvm.loop !0"
        self._begin(done)

    @contextmanager
    def when(self, condition: SSAValue) -> Iterator[Callable[[SSAValue, SSAValue], SSAValue]]:
        """`if condition` around what the `with` block emits.

        Right after the block, the function that this yields merges a value made inside with the
        value to use if the block was skipped.
        """
        before, (then, last, done) = self.block, self._labels("then", "last", "done")
        self._jump_if(condition, then, done)
        self._begin(then)
        yield lambda inside, skipped: self.emit(
            inside.type, f"phi {inside.type} [{inside.name}, %{last}], [{skipped.name}, %{before}]"
        )
        self._jump(last)
        self._begin(last)
        self._jump(done)
        self._begin(done)

    def either(
        self, condition: SSAValue, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        """`if condition: ... else: ...` around what the two callables emit."""
        then, otherwise, done = self._labels("then", "else", "done")
        self._jump_if(condition, then, otherwise)
        for label, emit_branch in ((then, if_true), (otherwise, if_false)):
            self._begin(label)
            emit_branch()
            self._jump(done)
        self._begin(done)

    def _labels(self, *names: str) -> list[str]:
        serial = next(self._serial)
        return [f"{name}{serial}" for name in names]

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label
        self.in_this_block.clear()

    def _jump(self, label: str) -> None:
        self.emit(VOID, f"br label %{label}")

    def _jump_if(self, condition: SSAValue, if_true: str, if_false: str) -> None:
        self.emit(VOID, f"br {condition}, label %{if_true}, label %{if_false}")


@functools.lru_cache(maxsize=1 << 10)
def alignment(type: Type) -> int:
    """What may be assumed of an address: users' outputs are aligned to one element, no more."""
    return 8 if type.element == "ptr" else type.bits // 8


class Module:
    """Functions, and declarations of whatever else they call."""

    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        self.variables: dict[str, str] = {}

    def __str__(self) -> str:
        external = [x for name, x in self._declarations.items() if name not in self._functions]
        functions = map(str, self._functions.values())
        return "\n\n".join(
            [*self.variables.values(), *functions, "\n".join(external), _ALIGNED_LOOP]
        )

    def define(
        self,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        *,
        internal: bool = False,
        attributes: str = "",
    ) -> Function:
        """Start a function. Its pointer parameters promise not to alias each other."""
        listed = ", ".join(
            f"{type}{' noalias' if type == PTR else ''} %p{n}" for n, type in enumerate(parameters)
        )
        linkage = "internal " if internal else ""
        header = f"define {linkage}{result} @{name}({listed}) nounwind {attributes}"
        self._functions[name] = Function(self, name, header, parameters)
        return self._functions[name]

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        if name not in self._declarations:
            listed = ", ".join(map(str, parameters))
            self._declarations[name] = f"declare {result} @{name}({listed})"
