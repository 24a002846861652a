"""Loop IR as pseudo-Python."""

from __future__ import annotations

from collections.abc import Sequence

from schedules.lower import ir
from schedules.lower.ir import Stmt, Value
from te.arith import ZERO, Index
from te.lang.expr import Op
from te.lang.notation import (
    ATOM,
    COMPARISON,
    CONDITIONAL,
    SUM,
    Snippet,
    format_call,
    format_graph,
    format_number,
)
from te.lang.printer import Names

_UPDATES = {Op.ADD: "+=", Op.MUL: "*="}


class LoopPrinter:
    """Collects the `lines` of functions. Variables and buffers get distinct names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names = Names()
        self.depth = 0
        self._offsets: dict[ir.Buffer, int] = {}

    def function(
        self, name: str, parameters: Sequence[ir.Buffer], body: Stmt, remark: str = ""
    ) -> None:
        listed = ", ".join(f"{self._name(x)}: {self._type(x)}" for x in parameters)
        self._suite(f"def {name}({listed}):{remark}", body)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def _suite(self, header: str, body: Stmt) -> None:
        self._line(header)
        self.depth += 1
        self._statement(body)
        self.depth -= 1

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case ir.For(var, start, stop, kind, body):
                bounds = ", ".join(map(self._index, [stop] if start == ZERO else [start, stop]))
                self._suite(f"for {self.names.of(var, var.name)} in {kind.value}({bounds}):", body)
                self.names.release(var)
            case ir.If(condition, then, otherwise):
                self._suite(f"if {self._texts(condition)[0]}:", then)
                if otherwise is not ir.NOTHING:
                    self._suite("else:", otherwise)
            case ir.Bind(var, value, body):
                self._line(f"{self.names.of(var, var.name)} = {self._texts(value)[0]}")
                self._statement(body)
                self.names.release(var)
            case ir.Block(body, buffers):
                for buffer in buffers:
                    make = f"{buffer.scope}_buffer"
                    at = f", offset={self._offsets[buffer]}" if buffer in self._offsets else ""
                    self._line(f"{self._name(buffer)} = {make}({self._type(buffer)}{at})")
                for inner in body:
                    self._statement(inner)
                if not body:
                    self._line("pass")
                for buffer in buffers:
                    self.names.release(buffer)
            case ir.Assign(targets, values, True):
                self._suite("with atomic():", ir.Assign(targets, values))
            case ir.Assign((target,), (ir.Apply(op=op, operands=(ir.Load() as old, term)),)) if (
                op in _UPDATES and (old.buffer, old.indices) == (target.buffer, target.indices)
            ):
                self._line(f" {_UPDATES[op]} ".join(self._texts(target, term)))
            case ir.Assign(targets, values):
                texts, n = self._texts(*targets, *values), len(targets)
                self._line(f"{', '.join(texts[:n])} = {', '.join(texts[n:])}")
            case ir.Invoke(callee, arguments):
                self._call(self.names.of(callee, callee.name), arguments)
            case ir.Fragment(count, is_transposed, arguments):
                self._call(f"load_{count}_matrices{'_transposed' * is_transposed}", arguments)
            case ir.Launch(name, body, indices, shared, offsets):
                self._offsets |= zip(shared, offsets, strict=False)
                extents = (
                    f"{self.names.of(x, x.name)} in {kind.value}({self._index(stmt.extent(kind))})"
                    for kind, x in indices.items()
                )
                header = f"with launch({', '.join([repr(name), *extents])}):"
                self._suite(header, ir.Block((body,), shared))
                for var in indices.values():
                    self.names.release(var)
            case ir.CooperativeFetch(body=body):
                self._suite("with all_threads():", body)
            case ir.AllReduce(totals, _, across):
                along = sorted(kind.value for kind in across)
                self._line(f"all_reduce({', '.join([*self._texts(*totals), *along])})")
            case ir.Barrier(in_flight):
                self._line(f"barrier(in_flight={in_flight})" if in_flight else "barrier()")
            case ir.CommitFetches():
                self._line("commit_fetches()")
            case ir.Copy(target, source, size, is_fetch, only_if):
                to, origin, *tests = self._texts(target, source, *filter(None, [only_if]))
                verb, test = (
                    "fetch" if is_fetch else "copy",
                    "".join(f", only_if={x}" for x in tests),
                )
                self._line(f"{verb}(&{to}, &{origin}, bytes={size}{test})")
            case ir.Prefetch(element):
                self._line(f"prefetch({self._texts(element)[0]})")

    def _call(self, name: str, arguments: Sequence[Value]) -> None:
        texts = zip(arguments, self._texts(*arguments), strict=True)
        listed = ", ".join("&" * isinstance(x, ir.Load) + text for x, text in texts)
        self._line(f"{name}({listed})")

    def _texts(self, *roots: Value) -> list[str]:
        """What the values share gets a line and a name of its own first."""

        def assign(code: Snippet) -> Snippet:
            self._line(f"{(name := self.names.fresh('t'))} = {code.text}")
            return Snippet(name)

        return [x.text for x in format_graph(roots, lambda x: x.operands, self._value, assign)]

    def _value(self, value: Value, operands: list[Snippet]) -> Snippet:
        match value:
            case ir.Literal():
                return format_number(value.number, value.dtype)
            case ir.Position():
                is_atom = value.index.nodes <= 2 and value.index.atom
                return Snippet(self._index(value.index), ATOM if is_atom else SUM)
            case ir.Predicate():
                return Snippet(self._inequality(value.index), COMPARISON)
            case ir.Load():
                indices = ", ".join(map(self._index, value.indices)) or "()"
                return Snippet(f"{self._name(value.buffer)}[{indices}]")
            case ir.IfThenElse() | ir.Apply(op=Op.SELECT):
                test, taken, other = operands
                text = f"{taken.within(COMPARISON)} if {test.within(CONDITIONAL)} else {other.text}"
                return Snippet(text, CONDITIONAL - 1)
            case ir.Apply(op=Op.AND, dtype="bool"):
                return Snippet(" and ".join(x.within(CONDITIONAL) for x in operands), CONDITIONAL)
            case ir.Let():
                name = self.names.of(value.var, value.var.name)
                return Snippet(f"let({name} := {operands[0].text}, {operands[1].text})")
            case ir.Shuffle():
                return Snippet(f"shuffle({operands[0].text}, {value.distance})")
            case ir.Fail():
                return Snippet("out_of_bounds()")
        assert isinstance(value, ir.Apply)
        return format_call(value.op, value.dtype, operands)

    def _inequality(self, index: Index) -> str:
        """`index >= 0`, with the loop variables on the left and no minus signs."""
        falling, rest = index.partition(lambda atom, k: k < 0)
        if falling.loop_variables or not rest.terms:
            return f"{self._index(-falling)} < {self._index(rest + 1)}"
        return f"{self._index(rest - rest.constant)} >= {self._index(-falling - rest.constant)}"

    def _index(self, index: Index) -> str:
        return index.format(lambda var: self.names.of(var, var.name))

    def _name(self, buffer: ir.Buffer) -> str:
        return self.names.of(buffer, buffer.name)

    def _type(self, buffer: ir.Buffer) -> str:
        text = f"{buffer.dtype}[{', '.join(map(self._index, buffer.shape)) or '()'}]"
        if buffer.strides != ir.Buffer.dense("", buffer.dtype, buffer.shape).strides:
            text += f", strides=[{', '.join(map(self._index, buffer.strides))}]"
        return text
