"""Traversals that need no Python stack, since a graph may be thousands of nodes deep.

`postorder` serves where each node is visited once. Any other recursion is written as a generator,
which yields its calls to `unwind`, a trampoline:

>>> def factorial(n):
...     return n * (yield factorial(n - 1)) if n else 1
>>> unwind(factorial(5))
120
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

Node = TypeVar("Node")
Result = TypeVar("Result")

# A recursive function written as a generator: `x = yield f(child)` stands for `x = f(child)`.
Recursion = Generator[Any, Any, Result]


def postorder(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Every reachable node once, each after its children, the first child first."""
    order: list[Node] = []
    seen: set[int] = set()
    path: list[tuple[Node, Iterator[Node]]] = []  # each node, and its siblings that are left
    siblings = iter(roots)
    while True:
        for node in siblings:
            if (key := id(node)) not in seen:
                seen.add(key)
                if below := children(node):
                    path.append((node, siblings))
                    siblings = iter(below)
                    break
                order.append(node)
        else:
            if not path:
                return order
            node, siblings = path.pop()
            order.append(node)


def unwind(call: Recursion[Result]) -> Result:
    """Run a `Recursion` to its result."""
    calls: list[Recursion[Any]] = [call]
    result: Any = None
    while calls:
        try:
            calls.append(calls[-1].send(result))
            result = None
        except StopIteration as returned:
            calls.pop()
            result = returned.value
    return result  # type: ignore[no-any-return]


def each(calls: Iterable[Recursion[Result]]) -> Recursion[list[Result]]:
    """The results of several recursive calls, made in order."""
    results = []
    for call in calls:
        results.append((yield call))
    return results
