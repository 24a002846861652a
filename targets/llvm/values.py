"""Code generation for a CPU: indices, values, loads and stores, as LLVM instructions.

Inside a vectorized loop the lane variable is a vector, and so is whatever depends on it; the rest
stays scalar, and is broadcast where the two meet. An access becomes the cheapest thing that its
index allows. With `j` as the lane:

    A[i]          the same in every lane     a scalar load
    A[8*i + j]    a ramp of stride 1         a vector load
    A[3*j]        constant distances         a few vector loads, and shuffles
    A[B[j]]       anything else              a gather; or if A is small, a permutation

A condition that differs between lanes becomes a mask, as in ispc (Pharr and Mark, "ispc: A SPMD
compiler for high-performance CPU programming", 2012). `mask` holds the lanes that the guards have
kept. There is always at least one, since code for none is jumped over. A speculatable access, which
is safe in every lane, ignores it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from schedules.errors import check_repeated_operations
from schedules.lower import ir, words
from schedules.lower.views import View
from targets.llvm import shuffles, tables
from targets.llvm.builder import I1, I64, VOID, Function, SSAValue, Type
from targets.llvm.description import CpuDescription
from targets.llvm.operations import Operations, floor_divmod, memory_type, register_type
from te.arith import ZERO, Atom, Compound, Div, Index, Max, Min, Mod, Var
from te.lang import dtypes
from te.lang.opcodes import Op
from te.walk import Recursion, each, postorder, unwind


class Lanes(NamedTuple):
    """The vectorized loop that code is inside."""

    var: Var
    start: Index
    width: int
    reduces: bool

    @property
    def iterations(self) -> range:
        return range(int(self.start), int(self.start) + self.width)


class ValueWriter:
    def __init__(
        self,
        function: Function,
        operations: Operations,
        fail: Callable[[str], None],
        cpu: CpuDescription,
    ) -> None:
        self.function = function
        self.operations = operations
        self.fail = fail
        self.cpu = cpu
        # Variables, buffers' addresses, and whatever has been computed and is still in scope.
        self.known: dict[Hashable, SSAValue] = {}
        self.lanes: Lanes | None = None
        self.mask: SSAValue | None = None
        self._work = 0
        self._stores = Counter[ir.Buffer]()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget, afterwards, what is computed inside."""
        count, lanes, mask = len(self.known), self.lanes, self.mask
        yield
        while len(self.known) > count:
            self.known.popitem()
        self.lanes, self.mask = lanes, mask

    @contextmanager
    def only_if(self, condition: SSAValue) -> Iterator[Callable[[SSAValue, SSAValue], SSAValue]]:
        """Code for the lanes where `condition` holds, which is skipped if there are none."""
        with self.scope():
            if condition.type.lanes > 1:
                # A selection, since `and` would let junk in the lanes that are off turn to poison.
                self.mask = condition if self.mask is None else self.mask.select(condition, 0)
                name = f"llvm.vector.reduce.or.{self.mask.type.suffix}"
                condition = self.function.call(I1, name, self.mask)
            with self.function.when(condition) as merge:
                yield merge

    def values(self, roots: Sequence[ir.Value]) -> list[SSAValue]:
        parts, count = ir.parts(roots), len(self.known)
        self._work = -len(parts)
        if sum(isinstance(x, ir.Load) for x in parts) >= shuffles.QUAD:
            self._load_transposed(roots)
        results = unwind(each(map(self._value, roots)))
        # A store may follow, and outdate the loads; indices stay good.
        recent = [self.known.popitem() for _ in range(len(self.known) - count)]
        self.known.update(item for item in reversed(recent) if not isinstance(item[0], ir.Value))
        return results

    def interleave_dots(self, roots: Sequence[ir.Value]) -> None:
        """Compute the chains of dots in some values side by side: all first dots, all second...

        The rows of a register tile share their words. Row by row, each word would be needed from
        the first row to the last, and they would not fit the registers.
        """
        chains: dict[ir.Value, words.DotChain] = {}

        def outside_chains(node: ir.Value) -> Sequence[ir.Value]:
            if (chain := self._native_chain(node)) and chain.dots[1:]:
                chains[node] = chain
                return ()
            return _always_needed(node)

        postorder(roots, outside_chains)
        totals = {node: self.values([chain.total])[0] for node, chain in chains.items()}
        for step in range(max((len(chain.dots) for chain in chains.values()), default=0)):
            for node, chain in chains.items():
                for dot in chain.dots[step : step + 1]:
                    totals[node] = self._add_dot(totals[node], dot, self.values(dot.operands))
        self.known.update(totals.items())

    def index(self, index: Index) -> SSAValue:
        if not index.terms:
            return self.function.constant(I64, index.constant)
        if index.constant:
            return self.index(index - index.constant) + index.constant
        if index not in self.known:
            terms = [
                self._atom(atom) if k == 1 else self._atom(atom) * k
                for atom, k in index.terms.items()
            ]
            total, *others = sorted(terms, key=lambda term: term.type.lanes)
            for term in others:
                total = total.broadcast(term.type.lanes) + term
            self.known[index] = total
        return self.known[index]

    def address(self, element: ir.Load, offset: Index | None = None) -> SSAValue:
        """With the constant added last, so that the accesses of an unrolled loop share the rest."""
        offset = offset or element.indices[0]
        if (address := self.known.get(key := (element.buffer, offset))) is None:
            if offset.constant:
                base = self.address(element, offset - offset.constant)
                step = self.function.constant(base.type.of("i64"), offset.constant)
            elif offset.terms:
                base, step = self.known[element.buffer.memory], self.index(offset)
            else:
                return self.known[element.buffer.memory]
            address = self.known[key] = self.function.offset(base, memory_type(element.dtype), step)
        return address

    def varies(self, element: ir.Load) -> bool:
        """Whether the lanes access different elements."""
        return bool(self._vectors_in(element.indices[0]))

    def store(self, targets: Sequence[ir.Load], values: Sequence[SSAValue]) -> None:
        bits = {
            x: self.operations.storable(y, x.dtype) for x, y in zip(targets, values, strict=True)
        }
        waiting = dict(bits)
        self._stores.update(target.buffer for target in targets)
        for elements, base, offsets in self._quads(targets) if targets[1:] else ():
            vectors = [bits[same[-1]].broadcast(len(offsets)) for same in elements]
            shuffles.write_transposed(partial(self._write, elements[0][0], base), offsets, vectors)
            for target in (x for same in elements for x in same):
                waiting.pop(target, None)
        for target, value in waiting.items():
            self._store(target, value)

    def _store(self, target: ir.Load, bits: SSAValue) -> None:
        f, mask = self.function, self.mask
        if self.lanes is None or (self.lanes.reduces and not self.varies(target)):
            f.store(bits, self.address(target))
            return
        bits = bits.broadcast(self.lanes.width)
        stride, first = self._ramp(target.indices[0])
        if stride != 1 and mask is None and (steps := self._steps(target)):
            for lane, offset in enumerate(steps[1]):
                self._write(target, steps[0], offset, bits.lane(lane))
            return
        if stride != 1:
            addresses = self.address(target).broadcast(self.lanes.width)
            name = f"llvm.masked.scatter.{bits.type.suffix}.{addresses.type.suffix}"
            f.call(VOID, name, bits, addresses, mask or f.constant(bits.type.of("i1"), 1))
            return
        address = self.address(target, first)
        if mask is not None and target.buffer.scope == ir.REGISTER and target.speculatable:
            # A masked store would force the tile into memory. Lanes past an edge are never
            # written out, so they may hold anything; lanes past a reduction's end are added up.
            if self.lanes.reduces:
                bits = self.operations.for_selection(mask).select(bits, f.load(bits.type, address))
            mask = None
        if mask is None:
            f.store(bits, address)
        else:
            f.call(VOID, f"llvm.masked.store.{bits.type.suffix}.p0", bits, address, mask)

    def _loaded(self, element: ir.Load) -> SSAValue:
        """The rows of a register tile share what they load, until its buffer is written."""
        if self.lanes is None or self.mask is not None:
            return self.operations.loaded(self._load(element), element.dtype)
        stores = self._stores[element.buffer.memory]
        key = element.buffer, element.indices, stores, self.function.block
        if (value := self.known.get(key)) is None:
            value = self.known[key] = self.operations.loaded(self._load(element), element.dtype)
        return value

    def _load(self, element: ir.Load) -> SSAValue:
        f, scalar = self.function, Type(memory_type(element.dtype))
        if self.lanes is None or not self.varies(element):
            return self._fetch(element, 1, self.address(element))
        vector = Type(scalar.element, self.lanes.width)
        mask = None if element.speculatable else self.mask
        stride, first = self._ramp(element.indices[0])
        if stride == 1 and mask is None:
            return self._load_run(element, first, self.lanes)
        zeros = f.constant(vector, 0)
        if stride == 1 and mask is not None:
            address = self.address(element, first)
            return f.call(vector, f"llvm.masked.load.{vector.suffix}.p0", address, mask, zeros)
        if mask is None and (steps := self._steps(element)):
            base, offsets = steps

            def exists(offset: int) -> bool:
                return ir.Load(element.buffer, [base + offset]).speculatable

            return shuffles.gathered(partial(self._read, element, base), offsets, exists)
        if table := self._as_table(element):
            indices = self.index(element.indices[0]).convert("trunc", "i32")
            # A lane that is masked off may have any index, even poison.
            return tables.looked_up(table, f.emit(indices.type, f"freeze {indices}"))
        addresses = self.address(element)
        name = f"llvm.masked.gather.{vector.suffix}.{addresses.type.suffix}"
        return f.call(vector, name, addresses, mask or f.constant(vector.of("i1"), 1), zeros)

    def _as_table(self, element: ir.Load) -> list[SSAValue]:
        """All of a small buffer, in registers; else nothing."""
        assert self.lanes is not None
        buffer, lanes = element.buffer, self.cpu.permuted_lanes
        size = buffer.shape[0].value or 0
        is_small = 1 < size <= tables.MOST_REGISTERS * lanes and size % lanes != 1
        # The offsets of a view may be negative.
        if not is_small or buffer.scope == ir.REGISTER or isinstance(buffer, View):
            return []
        if dtypes.size_of(element.dtype) > 4 or self.lanes.width > lanes:
            return []
        runs = (self._read(element, ZERO, n, min(lanes, size - n)) for n in range(0, size, lanes))
        return [run.shuffle([n % run.type.lanes for n in range(lanes)]) for run in runs]

    def _tabulated(self, node: ir.Apply) -> Recursion[SSAValue | None]:
        """A float that follows from a few bits: it is computed for each of their values at once."""
        lanes = self.cpu.permuted_lanes
        if node.dtype != "float32" or not self.lanes or self.lanes.width > lanes:
            return None
        if not (found := tables.sole_field(node, lanes)):
            return None
        field, mask = found
        bits = yield self._value(field.operands[0])
        if bits.type.lanes == 1:
            return None
        numbers = self.function.vector(bits.type.element, [n & mask for n in range(lanes)])
        writer = ValueWriter(self.function, self.operations, self.fail, self.cpu)
        writer.known[field] = numbers
        [table] = writer.values([node])  # which LLVM folds
        return tables.looked_up(
            [table], self.operations.apply(Op.CAST, field.dtype, "int32", [bits])
        )

    def _load_run(self, element: ir.Load, first: Index, lanes: Lanes) -> SSAValue:
        """LLVM loads 14 lanes as 8, 4 and 2, and joins them. Under a mask they are one load.

        But it does not hoist a masked load out of a loop, so that is only for a reduction's terms.
        """
        f, address = self.function, self.address(element, first)
        is_term = lanes.reduces and element.buffer.scope != ir.REGISTER
        if not (self.cpu.has_mask_registers and is_term and lanes.width.bit_count() > 1):
            return self._fetch(element, lanes.width, address)
        whole = Type(memory_type(element.dtype), 1 << lanes.width.bit_length())
        mask = f.vector("i1", [int(n < lanes.width) for n in range(whole.lanes)])
        name = f"llvm.masked.load.{whole.suffix}.p0"
        return f.call(whole, name, address, mask, f.constant(whole, 0)).shuffle(range(lanes.width))

    def _load_transposed(self, roots: Sequence[ir.Value]) -> None:
        """Of the loads that are made whatever the conditions, those that are cheaper together."""
        loads = (x for x in postorder(roots, _always_needed) if isinstance(x, ir.Load))
        for elements, base, offsets in self._quads(loads):
            vectors = shuffles.read_transposed(partial(self._read, elements[0][0], base), offsets)
            for same, bits in zip(elements, vectors, strict=True):
                self.known.update(dict.fromkeys(same, self.operations.loaded(bits, same[0].dtype)))

    def _quads(
        self, elements: Iterable[ir.Load]
    ) -> Iterator[tuple[list[list[ir.Load]], Index, list[int]]]:
        """Strided accesses at neighbouring places: those at each, and the first one's steps."""
        if not self.lanes or self.mask or not shuffles.can_transpose(self.lanes.width):
            return
        rows: dict[Hashable, dict[int, list[ir.Load]]] = defaultdict(lambda: defaultdict(list))
        for x in elements:
            if abs(self._ramp(index := x.indices[0])[0] or 0) >= shuffles.QUAD:
                rows[x.buffer, index - index.constant][index.constant].append(x)
        for row in rows.values():
            for start in shuffles.quads(row):
                steps = self._steps(row[start][0])
                assert steps
                yield [row[start + n] for n in range(shuffles.QUAD)], *steps

    def _read(self, element: ir.Load, base: Index, offset: int, count: int) -> SSAValue:
        return self._fetch(element, count, self.address(element, base + offset))

    def _fetch(self, element: ir.Load, count: int, address: SSAValue) -> SSAValue:
        """A run of elements. An input may start at any byte, as weights mapped from a file do."""
        return self.function.load(Type(memory_type(element.dtype), count), address, aligned=1)

    def _write(self, element: ir.Load, base: Index, offset: int, bits: SSAValue) -> None:
        self.function.store(bits, self.address(element, base + offset))

    def _steps(self, element: ir.Load) -> tuple[Index, list[int]] | None:
        """If the lanes lie at constant offsets from one scalar index: that, and those."""
        assert self.lanes is not None
        lane, index = self.lanes.var, element.indices[0]
        if self._vectors_in(index) - {lane}:
            return None
        return index.steps(lane, self.lanes.iterations)

    def _vectors_in(self, index: Index) -> set[Var]:
        return {var for var in index.variables if self.known[var].type.lanes > 1}

    def _ramp(self, index: Index) -> tuple[int | None, Index]:
        """The step between lanes, if it is a constant, and then the index in the first lane."""
        assert self.lanes is not None
        lane = self.lanes.var
        if self._vectors_in(index) - {lane}:
            return None, index
        stride = index.stride(lane)
        return stride, index.without(lane) + self.lanes.start * stride if stride else index

    def _value(self, node: ir.Value) -> Recursion[SSAValue]:
        if node not in self.known:
            self._work += 1
            check_repeated_operations(self._work)
            value = (yield from self._compute(node)) if node.operands else self._leaf(node)
            self.known[node] = value
        return self.known[node]

    def _leaf(self, node: ir.Value) -> SSAValue:
        match node:
            case ir.Load():
                return self._loaded(node)
            case ir.Literal():
                return self.function.constant(Type(register_type(node.dtype)), node.number)
            case ir.Position():
                return self.index(node.index)
            case ir.Predicate():
                return self._holds(node.index)
        assert isinstance(node, ir.Fail)
        self.fail(node.message)
        return self.function.constant(Type(register_type(node.dtype)), 0)

    def _compute(self, node: ir.Value) -> Recursion[SSAValue]:
        match node:
            case ir.Let(operands=(bound, body)):
                index = yield self._value(bound)
                with self.scope():
                    self.known[node.var] = index
                    result: SSAValue = yield self._value(body)
                return result
            case ir.IfThenElse(operands=(test, if_true, if_false)):
                condition = yield self._value(test)
                taken = yield self._branch(if_true, condition)
                other = yield self._branch(if_false, ~condition)
                if not all(x.speculatable or not x.operands for x in (if_true, if_false)):
                    condition = self.operations.for_selection(condition)
                return SSAValue.select(*_equally_wide([condition, taken, other]))
        assert isinstance(node, ir.Apply)
        if chain := self._native_chain(node):
            total: SSAValue = yield self._value(chain.total)
            for dot in chain.dots:
                total = self._add_dot(total, dot, (yield from each(map(self._value, dot.operands))))
            return total
        if node.op in words.OPERATIONS:
            return (yield from self._value(words.written_out(node)))
        if looked_up := (yield from self._tabulated(node)):
            return looked_up
        if fused := node.multiply_add():
            x, y, z = _equally_wide((yield from each(map(self._value, fused))))
            return x.intrinsic("fmuladd", y, z)
        operands = yield from each(map(self._value, node.operands))
        source = node.operands[0].dtype
        return self.operations.apply(node.op, source, node.dtype, _equally_wide(operands))

    def _native_chain(self, node: ir.Value) -> words.DotChain | None:
        chain = words.dot_chain(node)
        rows = self.cpu.lane_instructions
        return chain if chain and all(dot.op in rows for dot in chain.dots) else None

    def _add_dot(self, total: SSAValue, dot: ir.Apply, operands: Sequence[SSAValue]) -> SSAValue:
        return self.cpu.lane_instructions[dot.op].apply(*_equally_wide([total, *operands]))

    def _branch(self, node: ir.Value, condition: SSAValue) -> Recursion[SSAValue]:
        if node.speculatable or node in self.known:
            return (yield from self._value(node))
        with self.only_if(condition) as merge:
            value: SSAValue = yield self._value(node)
        return merge(value, value.like(0))

    def _holds(self, index: Index) -> SSAValue:
        if self.lanes is not None:
            stride, first = self._ramp(index)
            if stride and abs(stride) < 1 << 20:
                # Clamped, the comparison needs only 32-bit lanes, like the data that it masks.
                near = self.index(first).intrinsic("smin", 1 << 30).intrinsic("smax", -(1 << 30))
                steps = self.function.vector("i32", [-stride * n for n in range(self.lanes.width)])
                return near.convert("trunc", "i32").broadcast(self.lanes.width) >= steps
        # Comparing the two sides cannot overflow where their difference would.
        falling, rest = index.partition(lambda _, k: k < 0)
        if not rest.terms:
            return self.index(-falling) <= rest.constant
        left, right = _equally_wide([self.index(x - rest.constant) for x in (rest, -falling)])
        return left >= right

    def _atom(self, atom: Atom) -> SSAValue:
        if atom not in self.known:
            assert isinstance(atom, Compound), f"{atom} is not in scope"
            a, *others = _equally_wide([self.index(operand) for operand in atom.operands])
            if isinstance(atom, Div | Mod):
                a = _divide(atom, a, others[0])
            elif isinstance(atom, Min | Max):
                a = a.intrinsic("smin" if isinstance(atom, Min) else "smax", *others)
            else:
                for factor in others:
                    a *= factor
            self.known[atom] = a
        return self.known[atom]


def _always_needed(node: ir.Value) -> Sequence[ir.Value]:
    """The operands that are evaluated whatever the conditions."""
    return node.operands[:1] if isinstance(node, ir.IfThenElse | ir.Let) else node.operands


def _divide(atom: Div | Mod, a: SSAValue, b: SSAValue) -> SSAValue:
    dividend, divisor = atom.operands
    if dividend.low < 0:
        return floor_divmod(a, b)[isinstance(atom, Mod)]
    opcode = "udiv" if isinstance(atom, Div) else "urem"
    if divisor.terms:
        b = b.intrinsic("smax", 1)  # a size of 0 empties the loops, but this may be outside them
    if max(dividend.high, divisor.high) < 1 << 32:
        narrow = a.convert("trunc", "i32").binary(opcode, b.convert("trunc", "i32"))
        return narrow.convert("zext", "i64")
    return a.binary(opcode, b)


def _equally_wide(values: Sequence[SSAValue]) -> list[SSAValue]:
    lanes = max([value.type.lanes for value in values])
    return [value.broadcast(lanes) for value in values]
