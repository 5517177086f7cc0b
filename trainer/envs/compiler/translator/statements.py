"""Statements: one function for each kind of node."""

import ast
import importlib
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from trainer.envs.compiler.obstacles import USE_PLAIN_CODE, Obstacle, Reported, Stop
from trainer.envs.compiler.source import assigned_names
from trainer.envs.compiler.translator import (
    attributes,
    builtin_rules,
    calls,
    containers,
    expressions,
    operators,
    sequences,
)
from trainer.envs.compiler.translator.context import Context, DeadEnd, Edge, Handler, Loop
from trainer.envs.compiler.types import (
    ABSENT,
    NONE,
    POISON,
    TEXT,
    Value,
    class_of,
    is_constant,
    known,
    python_value,
)


def function_body(ctx: Context, node: Any) -> Value:
    """The value that a function returns. Its frame is the current one."""
    if isinstance(node, ast.Lambda):
        return expressions.evaluate(ctx, node.body)
    try:
        run(ctx, node.body)
        _leave_function(ctx, NONE)
    except DeadEnd:
        pass
    return ctx.merge(ctx.frame.returns)


def _leave_function(ctx: Context, value: Value) -> None:
    frame = ctx.frame
    if not frame.closures and not frame.is_in_try:  # so nothing reads its variables any more
        frame.variables = {}
    ctx.leave(frame.returns, value)


def run(ctx: Context, body: Sequence[ast.stmt]) -> None:
    for node in body:
        if expressions.guarded(ctx, node, _STATEMENTS.get(type(node), _unknown)) == POISON:
            ctx.frame.variables |= dict.fromkeys(assigned_names(node), POISON)


def _unknown(ctx: Context, node: ast.stmt) -> None:
    if isinstance(node, ast.Global | ast.Nonlocal):
        raise Obstacle(
            f"`{type(node).__name__.lower()}` is not compiled",
            f"Keep `{node.names[0]}` in an attribute, as self.{node.names[0]}.",
        )
    raise Obstacle("this kind of statement is not compiled", USE_PLAIN_CODE)


# Assignment


def assign(ctx: Context, target: ast.AST, value: Value) -> None:
    if isinstance(target, ast.Name):
        if expressions.is_iterator(value) and not ctx.frame.is_ours:
            raise Obstacle("an iterator is kept in a variable", "Write list(...) around it.")
        ctx.frame.variables[target.id] = value
    elif isinstance(target, ast.Attribute):
        attributes.set_(ctx, expressions.evaluate(ctx, target.value), target.attr, value)
    elif isinstance(target, ast.Subscript):
        container, key = (expressions.evaluate(ctx, x) for x in (target.value, target.slice))
        containers.set_item(ctx, container, key, value)
    elif isinstance(target, ast.Tuple | ast.List):
        for part, item in zip(target.elts, _spread(ctx, target.elts, value), strict=True):
            assign(ctx, part.value if isinstance(part, ast.Starred) else part, item)


def _spread(ctx: Context, targets: list[ast.expr], value: Value) -> list[Value]:
    stars = [i for i, target in enumerate(targets) if isinstance(target, ast.Starred)]
    if not stars or value == POISON:
        return expressions.parts_of(ctx, value, len(targets))
    items = sequences.unpack(ctx, value)
    start, stop = stars[0], len(items) - (len(targets) - 1 - stars[0])
    if stop < start:
        ctx.throw(ValueError, "not enough values to unpack")
    return [*items[:start], containers.make_list(ctx, items[start:stop]), *items[stop:]]


def _assign(ctx: Context, node: ast.Assign | ast.AnnAssign) -> None:
    if node.value is not None:
        value = expressions.evaluate(ctx, node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            assign(ctx, target, value)


def _augment(ctx: Context, node: ast.AugAssign) -> None:
    target = node.target

    def updated(old: Value) -> Value:
        op = expressions.OPERATORS[type(node.op)]
        return operators.in_place(ctx, op, old, expressions.evaluate(ctx, node.value))

    if isinstance(target, ast.Name):
        assign(ctx, target, updated(expressions.evaluate(ctx, target)))
        return
    owner = expressions.evaluate(ctx, target.value)
    if isinstance(target, ast.Attribute):
        attributes.set_(ctx, owner, target.attr, updated(attributes.get(ctx, owner, target.attr)))
    else:
        key = expressions.evaluate(ctx, target.slice)
        containers.set_item(ctx, owner, key, updated(containers.get_item(ctx, owner, key)))


def _delete(ctx: Context, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            container, key = (expressions.evaluate(ctx, x) for x in (target.value, target.slice))
            containers.delete_item(ctx, container, key)
        else:
            expressions.evaluate(ctx, target)  # which must be there
            assign(ctx, target, ABSENT)


def _define(ctx: Context, node: ast.FunctionDef) -> None:
    if node.decorator_list:
        raise Obstacle("a nested function has a decorator", "Define it outside, or as a method.")
    ctx.frame.variables[node.name] = expressions.closure(ctx, node)


def _import(ctx: Context, node: ast.Import | ast.ImportFrom) -> None:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            package = ctx.frame.function.__globals__.get("__package__")
            module = importlib.import_module("." * node.level + (node.module or ""), package)
            value = attributes.get(ctx, known(module), alias.name)
        else:
            module = importlib.import_module(alias.name)
            value = known(module if alias.asname else __import__(alias.name))
        ctx.frame.variables[alias.asname or alias.name.partition(".")[0]] = value


# Branches and loops


def _if(ctx: Context, node: ast.If) -> None:
    yes, no = expressions.condition(ctx, node.test)
    ends = ctx.resume(yes, lambda: run(ctx, node.body))
    ctx.merge(ends + ctx.resume(no, lambda: run(ctx, node.orelse)))


def _for(ctx: Context, node: ast.For) -> None:
    def body(item: Value) -> None:
        assign(ctx, node.target, item)
        run(ctx, node.body)

    iterable = expressions.evaluate(ctx, node.iter)
    loop = sequences.iterate(ctx, iterable, assigned_names(node.target, *node.body), body)
    _after_loop(ctx, loop, node)


def _while(ctx: Context, node: ast.While) -> None:
    def one_round(loop: Loop) -> None:
        yes, no = expressions.condition(ctx, node.test)
        loop.ends += no
        ctx.merge(yes)
        with ctx.looping(loop):
            run(ctx, node.body)

    _after_loop(ctx, ctx.loop(assigned_names(node.test, *node.body), one_round), node)


def _after_loop(ctx: Context, loop: Loop, node: ast.For | ast.While) -> None:
    ctx.merge(ctx.resume(loop.ends, lambda: run(ctx, node.orelse)) + loop.breaks)


def _return(ctx: Context, node: ast.Return) -> None:
    _leave_function(ctx, expressions.evaluate(ctx, node.value) if node.value else NONE)


def _match(ctx: Context, node: ast.Match) -> None:
    subject = expressions.evaluate(ctx, node.subject)
    going, ends = [ctx.edge()], []
    for case in node.cases:
        if not going:
            break
        ctx.merge(going)
        yes, going = ctx.fork(operators.truth(ctx, _matches(ctx, case.pattern, subject)))
        if case.guard and yes:
            ctx.merge(yes)
            yes, no = expressions.condition(ctx, case.guard)
            going += no
        ends += ctx.resume(yes, partial(run, ctx, case.body))
    ctx.merge(ends + going)


def _matches(ctx: Context, pattern: ast.pattern, subject: Value) -> Value:
    def chain(tests: list[tuple[ast.pattern, Value]], needs_all: bool) -> Value:
        if not tests:
            return known(needs_all)
        holds = operators.truth(ctx, _matches(ctx, *tests[0]))
        goes_on = holds if needs_all else ctx.code.negate(holds)
        return ctx.branch(
            goes_on, lambda: chain(tests[1:], needs_all), lambda: known(not needs_all)
        )

    def sequence(patterns: list[ast.pattern], found: Value) -> Value:
        if not issubclass(class_of(found), list | tuple):
            return known(False)
        fits = operators.binary(
            ctx, operator.eq, builtin_rules.length(ctx, found), known(len(patterns))
        )

        def each() -> Value:
            items = sequences.unpack(ctx, found, len(patterns))
            return chain(list(zip(patterns, items, strict=True)), True)

        return ctx.branch(operators.truth(ctx, fits), each, lambda: known(False))

    if isinstance(pattern, ast.MatchValue):
        return operators.binary(ctx, operator.eq, subject, expressions.evaluate(ctx, pattern.value))
    if isinstance(pattern, ast.MatchSingleton):
        return operators.identical(ctx, subject, known(pattern.value))
    if isinstance(pattern, ast.MatchOr):
        return chain([(option, subject) for option in pattern.patterns], False)
    if isinstance(pattern, ast.MatchAs) and pattern.pattern is None:
        if pattern.name:
            ctx.frame.variables[pattern.name] = subject
        return known(True)
    if isinstance(pattern, ast.MatchSequence) and ast.MatchStar not in map(type, pattern.patterns):
        return ctx.split([subject], partial(sequence, pattern.patterns))
    raise Obstacle("this kind of pattern is not compiled", "Write it with if and elif.")


def _with(ctx: Context, node: ast.With) -> None:
    for item in node.items:
        manager = item.context_expr
        opened = expressions.evaluate(ctx, getattr(manager, "func", manager))
        if opened == known(open):
            calls.call(ctx, opened, [])
        if opened != known(np.errstate) or "raise" in ast.unparse(manager):
            raise Obstacle("`with` is not compiled", "Do without it, or move it to __init__.")
    run(ctx, node.body)


# Exceptions


def _message(node: ast.AST | None) -> str:
    """An error's message as its source has it."""
    if node is None:
        return ""
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def _assert(ctx: Context, node: ast.Assert) -> None:
    if __debug__:
        yes, no = expressions.condition(ctx, node.test)
        ctx.resume(no, lambda: ctx.throw(AssertionError, _message(node.msg)))
        ctx.merge(yes)


def _raise(ctx: Context, node: ast.Raise) -> None:
    arguments = node.exc.args if isinstance(node.exc, ast.Call) else []
    error = node.exc and expressions.evaluate(ctx, getattr(node.exc, "func", node.exc))
    if not (error and is_constant(error.type) and isinstance(error.type.value, type)):
        if ctx.handlers:
            raise Obstacle("an exception is raised again", "Raise a new one, by its class.")
        ctx.stop("an exception is raised")
    kind = error.type.value
    if not ctx.frame.is_ours:
        ctx.throw(kind, _message(arguments[0] if arguments else None))
    # Our library refuses a form by raising an Obstacle, and gives numbers after a message.
    values = [expressions.evaluate(ctx, argument) for argument in arguments]
    if kind is Obstacle:
        raise Obstacle(*(value.type.value for value in values))
    message = python_value(values[0].type) if values and calls.is_plain(values[0]) else ""
    numbers = [sequences.index_of(ctx, value) for value in values[1:]]
    if kind is Stop:
        ctx.stop(message, *numbers)
    ctx.throw(kind, message, *numbers)


def _try(ctx: Context, node: ast.Try) -> None:
    frame = ctx.frame
    loop = frame.loops[-1] if frame.loops else Loop()
    exits = [frame.returns, loop.breaks, loop.continues]
    waiting = [len(edges) for edges in exits]
    caught_outside = sum(len(handler.edges) for handler in ctx.handlers)
    was_in_try, frame.is_in_try = frame.is_in_try, True
    try:
        ends = _try_except(ctx, node)
    finally:
        frame.is_in_try = was_in_try
    if node.finalbody:
        if sum(len(handler.edges) for handler in ctx.handlers) > caught_outside:
            raise Obstacle("an exception that is caught passes this `finally`", "Do without it.")
        for edges, count in zip(exits, waiting, strict=True):
            leaving, edges[count:] = edges[count:], []
            edges += _through_finally(ctx, leaving, node)
        ends = _through_finally(ctx, ends, node)
    ctx.merge(ends)


def _try_except(ctx: Context, node: ast.Try) -> list[Edge]:
    handlers = []
    for clause in node.handlers:
        caught = expressions.evaluate(ctx, clause.type) if clause.type else known(BaseException)
        if not is_constant(caught.type):
            raise Reported
        handlers.append(Handler(python_value(caught.type), ctx.frame, []))
    with ctx.handling(handlers):
        ends = ctx.resume([ctx.edge()], lambda: run(ctx, node.body))
    ends = ctx.resume(ends, lambda: run(ctx, node.orelse))

    def handle(clause: ast.ExceptHandler) -> None:
        if clause.name:
            ctx.frame.variables[clause.name] = TEXT
        run(ctx, clause.body)

    for clause, handler in zip(node.handlers, handlers, strict=True):
        ends += ctx.resume(handler.edges, partial(handle, clause))
    return ends


def _through_finally(ctx: Context, edges: list[Edge], node: ast.Try) -> list[Edge]:
    try:
        value = ctx.merge(edges)
        run(ctx, node.finalbody)
    except DeadEnd:
        return []
    return [ctx.edge(value)]


def _expression(ctx: Context, node: ast.Expr) -> None:
    expressions.evaluate(ctx, node.value)


_STATEMENTS: dict[type, Callable[[Context, Any], Any]] = {
    ast.Expr: _expression,
    ast.Pass: lambda ctx, node: None,
    ast.Assign: _assign,
    ast.AnnAssign: _assign,
    ast.AugAssign: _augment,
    ast.Delete: _delete,
    ast.FunctionDef: _define,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.If: _if,
    ast.For: _for,
    ast.While: _while,
    ast.Break: lambda ctx, node: ctx.leave(ctx.frame.loops[-1].breaks),
    ast.Continue: lambda ctx, node: ctx.leave(ctx.frame.loops[-1].continues),
    ast.Return: _return,
    ast.Match: _match,
    ast.With: _with,
    ast.Assert: _assert,
    ast.Raise: _raise,
    ast.Try: _try,
}
