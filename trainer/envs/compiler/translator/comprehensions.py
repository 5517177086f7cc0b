"""Generator expressions and comprehensions.

A generator is as lazy as Python's: its loops are written where it is consumed, around the body of
the loop that consumes it. A comprehension is a generator that is consumed at once.
"""

import ast
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.envs.compiler.facts import MAX_GROUP
from trainer.envs.compiler.obstacles import Obstacle
from trainer.envs.compiler.source import assigned_names
from trainer.envs.compiler.translator import calls, expressions, operators, sequences, statements
from trainer.envs.compiler.translator.context import Closure, Context, Frame, Loop, holds_closure
from trainer.envs.compiler.types import NONE, POISON, Value, group, known, members

Bound = dict[str, Value]


def generator(ctx: Context, node: Any) -> Value:
    iterable = expressions.evaluate(ctx, node.generators[0].iter)
    if iterable == POISON:
        return POISON
    return group(sequences.Generator, [expressions.closure(ctx, node), iterable])


def collected(ctx: Context, node: Any, kind: type) -> Value:
    return calls.call(ctx, known(kind), [generator(ctx, node)])


@contextlib.contextmanager
def _scope(ctx: Context, code: Closure, bound: Bound) -> Iterator[Frame]:
    """The generator's own variables, which need no merging since each round assigns them anew."""
    names = assigned_names(*(clause.target for clause in code.node.generators))
    frame = Frame(code.frame.function, names, code.frame, code.frame.is_ours, code.node)
    frame.variables = dict(bound)
    with ctx.inside(frame):
        yield frame


def _evaluate(ctx: Context, code: Closure, bound: Bound, node: ast.AST) -> Value:
    with _scope(ctx, code, bound):
        return expressions.evaluate(ctx, node)


def _bind(ctx: Context, code: Closure, bound: Bound, target: ast.AST, item: Value) -> Bound:
    with _scope(ctx, code, bound) as frame:
        statements.assign(ctx, target, item)
    return frame.variables


def _element(ctx: Context, code: Closure, bound: Bound) -> Value:
    node = code.node
    if isinstance(node, ast.DictComp):
        item = group(tuple, [_evaluate(ctx, code, bound, part) for part in (node.key, node.value)])
    else:
        item = _evaluate(ctx, code, bound, node.elt)
    if holds_closure(item.type) and not code.frame.is_ours:  # It would see a later round's values.
        raise Obstacle("a comprehension makes functions or generators", "Make their results.")
    return item


def listed(ctx: Context, value: Value) -> list[Value] | None:
    """A generator's items one by one, if they are few and their number is known."""
    closure, iterable = members(value)
    code = closure.type.value
    clause, *others = code.node.generators
    is_ours = code.frame.is_ours
    if others or (clause.ifs and not is_ours) or not sequences.is_short(ctx, iterable):
        return None
    count = sequences.static_length(ctx, iterable) or 0
    if not is_ours and count * ctx.copies > 2 * MAX_GROUP and count > 4:
        return None
    sequence = sequences.sequence_of(ctx, iterable)
    items = []
    copies, ctx.copies = ctx.copies, ctx.copies * (1 if is_ours else max(count, 1))
    try:
        for index in range(count):
            bound = _bind(ctx, code, {}, clause.target, sequence.item(index))
            tests = [operators.truth(ctx, _evaluate(ctx, code, bound, x)) for x in clause.ifs]
            if not all(isinstance(test, bool) for test in tests):
                return None  # Our library's generators have no effects, so no harm is done.
            if all(tests):
                items.append(_element(ctx, code, bound))
    finally:
        ctx.copies = copies
    return items


def iterate(ctx: Context, value: Value, names: Iterable[str], body: Callable[[Value], Any]) -> Loop:
    """As `sequences.iterate`, over a generator."""
    closure, first = members(value)
    code = closure.type.value
    clauses = code.node.generators

    def level(depth: int, iterable: Value, outer: Bound) -> Loop:
        def one(item: Value) -> None:
            bound = _bind(ctx, code, outer, clauses[depth].target, item)
            filtered(bound, clauses[depth].ifs)

        def filtered(bound: Bound, tests: list[ast.expr]) -> Any:
            if tests:
                holds = operators.truth(ctx, _evaluate(ctx, code, bound, tests[0]))
                return ctx.branch(holds, lambda: filtered(bound, tests[1:]), lambda: NONE)
            if depth == len(clauses) - 1:
                body(_element(ctx, code, bound))
                return NONE
            inner = level(depth + 1, _evaluate(ctx, code, bound, clauses[depth + 1].iter), bound)
            ctx.frame.loops[-1].breaks += inner.breaks
            return ctx.merge(inner.ends)

        return sequences.iterate(ctx, iterable, names, one)

    return level(0, first, {})
