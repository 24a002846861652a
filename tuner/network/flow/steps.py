"""A model's control flow, as data: blocks of steps, some of which hold further blocks.

A value is a tensor, a size or a sequence. While a model is read they are `Tensor`s and `Var`s, and
what computes a tensor is left to its formula. `segments` then makes those formulas into steps too,
and numbers the values. `x[x > 0]` becomes

    mask, count = segment 0 (x)
    n           = size (count)
    y           = segment 1 (x, mask, n)

| Kind       | Operands                       | Results                                          |
|------------|--------------------------------|--------------------------------------------------|
| `segment`  | The inputs of engine `number`  | Its outputs                                      |
| `constant` |                                | The array of this `dtype`, `shape` and `data`    |
| `size`     | An integer                     | A size. If it is negative, `refusal` is raised   |
| `extent`   | A tensor                       | The size that is its length along `axis`         |
| `check`    | A bool                         | None. If it is false, `refusal` is raised        |
| `relation` | Sizes                          | None. It raises if a `Relation` among them fails |
| `if`       | A bool                         | Those of the first block, or else of the second  |
| `loop`     | See `interpreter._loop`        | The carried values, then a stack of each other   |

The other kinds make and read sequences. A block may read any value around it, as in ONNX and MLIR.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Value = Any


class Step(NamedTuple):
    kind: str
    operands: Sequence[Value]
    results: Sequence[Value]
    attributes: Mapping[str, Any] = {}
    blocks: Sequence[Block] = ()

    @property
    def reads(self) -> list[Value]:
        """Its operands, and what its blocks read from around them."""
        return [*self.operands, *(value for block in self.blocks for value in block.captured)]


class Block(NamedTuple):
    """`captured` has what it reads from the blocks around it."""

    parameters: Sequence[Value]
    steps: Sequence[Step]
    results: Sequence[Value]
    captured: Sequence[Value] = ()

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.all_steps()

    @staticmethod
    def from_json(entry: Sequence[Any]) -> Block:
        """From what `json` has made of a block whose values are numbers."""
        parameters, steps, results, captured = entry
        read = [Step(*x[:-1])._replace(blocks=list(map(Block.from_json, x[-1]))) for x in steps]
        return Block(parameters, read, results, captured)
