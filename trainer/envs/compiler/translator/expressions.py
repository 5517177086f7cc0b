"""Expressions: one function for each kind of node."""

import ast
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from trainer.envs.compiler.library import lists, mappings
from trainer.envs.compiler.obstacles import USE_PLAIN_CODE, Obstacle, Reported
from trainer.envs.compiler.translator import (
    attributes,
    calls,
    comprehensions,
    containers,
    numbers,
    operators,
    sequences,
)
from trainer.envs.compiler.translator.context import Closure, Context, DeadEnd, Edge, Frame
from trainer.envs.compiler.types import (
    ABSENT,
    NONE,
    POISON,
    TEXT,
    Group,
    Value,
    class_of,
    group,
    is_constant,
    known,
    members,
    options_of,
    python_value,
)

OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


def evaluate(ctx: Context, node: ast.AST) -> Value:
    return guarded(ctx, node, _EXPRESSIONS.get(type(node), _unknown))


def guarded(ctx: Context, node: ast.AST, translate: Callable[[Context, Any], Any]) -> Any:
    """Translate a node. An obstacle in it is noted, so that the pass can find the others too."""
    frame = ctx.frame
    outer, frame.node = frame.node, node
    try:
        return translate(ctx, node)
    except DeadEnd:
        raise
    except Obstacle as obstacle:
        return ctx.report(obstacle)
    except Exception as error:  # a form that no rule foresaw
        unforeseen = Obstacle("this use of these types is not compiled", USE_PLAIN_CODE)
        unforeseen.__cause__ = error
        return ctx.report(unforeseen)
    finally:
        frame.node = outer


def _unknown(ctx: Context, node: ast.AST) -> Value:
    if isinstance(node, ast.Yield | ast.YieldFrom):
        raise Obstacle("`yield` is not compiled", "Append the items to a list, and return that.")
    raise Obstacle("this kind of expression is not compiled", USE_PLAIN_CODE)


def condition(ctx: Context, node: ast.AST) -> tuple[list[Edge], list[Edge]]:
    """The paths on which an expression is true, and those on which it is false."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return condition(ctx, node.operand)[::-1]
    if not isinstance(node, ast.BoolOp):
        try:
            bit = guarded(ctx, node, lambda *_: operators.truth(ctx, evaluate(ctx, node)))
        except DeadEnd:
            return [], []
        return ctx.fork("undef" if bit == POISON else bit)
    is_and = isinstance(node.op, ast.And)
    going, decided = [ctx.edge()], []
    for part in node.values:
        if going:
            ctx.merge(going)
            yes, no = condition(ctx, part)
            going = yes if is_and else no
            decided += no if is_and else yes
    return (going, decided) if is_and else (decided, going)


def _name(ctx: Context, node: ast.Name) -> Value:
    name, frame = node.id, ctx.frame
    while name not in frame.names and frame.parent:
        frame = frame.parent
    if name not in frame.names:
        value = attributes.outer_name(ctx, frame.function, name)
    else:
        value = frame.variables.get(name, ABSENT)
    if ABSENT.type not in options_of(value.type):
        return value
    error = UnboundLocalError if name in frame.names else NameError
    return ctx.if_present(value, partial(ctx.throw, error, f"'{name}' has no value here"))


def _named(ctx: Context, node: ast.NamedExpr) -> Value:
    if node.target.id not in ctx.frame.names:
        raise Obstacle("`:=` in a comprehension is not compiled", "Write it as a loop.")
    value = evaluate(ctx, node.value)
    ctx.frame.variables[node.target.id] = value
    return value


def _unary(ctx: Context, node: ast.UnaryOp) -> Value:
    value = evaluate(ctx, node.operand)
    if isinstance(node.op, ast.Not):
        return numbers.boolean(ctx, ctx.code.negate(operators.truth(ctx, value)))
    return operators.unary(ctx, OPERATORS[type(node.op)], value)


def _binary(ctx: Context, node: ast.BinOp) -> Value:
    left, right = evaluate(ctx, node.left), evaluate(ctx, node.right)
    return operators.binary(ctx, OPERATORS[type(node.op)], left, right)


def _boolean(ctx: Context, node: ast.BoolOp, first: int = 0) -> Value:
    value = evaluate(ctx, node.values[first])
    if first == len(node.values) - 1:
        return value
    is_true = operators.truth(ctx, value)
    goes_on = is_true if isinstance(node.op, ast.And) else ctx.code.negate(is_true)
    return ctx.branch(goes_on, lambda: _boolean(ctx, node, first + 1), lambda: value)


def _compare(ctx: Context, node: ast.Compare) -> Value:
    def chain(left: Value, place: int) -> Value:
        right = evaluate(ctx, node.comparators[place])
        result = _relation(ctx, node.ops[place], left, right)
        if place == len(node.ops) - 1:
            return result
        holds = operators.truth(ctx, result)
        return ctx.branch(holds, lambda: chain(right, place + 1), lambda: result)

    return chain(evaluate(ctx, node.left), 0)


def _relation(ctx: Context, op: ast.AST, left: Value, right: Value) -> Value:
    if type(op) in OPERATORS:
        return operators.binary(ctx, OPERATORS[type(op)], left, right)
    if isinstance(op, ast.Is | ast.IsNot):
        holds = operators.truth(ctx, operators.identical(ctx, left, right))
    else:
        holds = operators.truth(ctx, containers.contains(ctx, right, left))
    is_negated = isinstance(op, ast.IsNot | ast.NotIn)
    return numbers.boolean(ctx, ctx.code.negate(holds) if is_negated else holds)


def _choice(ctx: Context, node: ast.IfExp) -> Value:
    yes, no = condition(ctx, node.test)
    ends = ctx.resume(yes, lambda: evaluate(ctx, node.body))
    return ctx.merge(ends + ctx.resume(no, lambda: evaluate(ctx, node.orelse)))


def _subscript(ctx: Context, node: ast.Subscript) -> Value:
    inner = node.value
    if not isinstance(inner, ast.Subscript):
        return _item(ctx, evaluate(ctx, inner), evaluate(ctx, node.slice))
    table, row = evaluate(ctx, inner.value), evaluate(ctx, inner.slice)
    is_matrix = containers.is_table_of_objects(table) and table.type.value.ndim == 2
    if is_matrix and not any(class_of(Value(x)) is tuple for x in options_of(row.type)):
        column = evaluate(ctx, node.slice)  # `letters[row][column]` is one element.
        return _item(ctx, table, POISON if POISON in (row, column) else group(tuple, [row, column]))
    return _item(ctx, _item(ctx, table, row), evaluate(ctx, node.slice))


def _item(ctx: Context, container: Value, key: Value) -> Value:
    return POISON if key == POISON else containers.get_item(ctx, container, key)


def _slice(ctx: Context, node: ast.Slice) -> Value:
    parts = node.lower, node.upper, node.step
    return group(slice, [evaluate(ctx, part) if part else NONE for part in parts])


def _items(ctx: Context, nodes: list[ast.expr]) -> list[Value]:
    items = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += sequences.unpack(ctx, evaluate(ctx, node.value))
        else:
            items.append(evaluate(ctx, node))
    return items


def _display(ctx: Context, node: ast.List | ast.Tuple | ast.Set) -> Value:
    items: list[Value] = []
    grown = None  # the list so far, once its length is no longer known
    for element in node.elts:
        is_starred = isinstance(element, ast.Starred)
        value = evaluate(ctx, element.value if isinstance(element, ast.Starred) else element)
        if is_starred and grown is None and not sequences.is_short(ctx, value):
            grown = containers.heap_list(ctx, items)
        if grown and is_starred:
            calls.call(ctx, known(lists.extend), [grown, value])
        elif grown:
            containers.append(ctx, grown, value)
        else:
            items += sequences.unpack(ctx, value) if is_starred else [value]
    if isinstance(node, ast.List) and not node.elts:  # which is there to be filled
        return containers.heap_list(ctx, [])
    if isinstance(node, ast.List):
        return grown or containers.make_list(ctx, items)
    if isinstance(node, ast.Set):
        return calls.call(ctx, known(set), [grown or group(tuple, items)])
    return calls.call(ctx, known(tuple), [grown]) if grown else group(tuple, items)


def _dict(ctx: Context, node: ast.Dict) -> Value:
    entries = [
        (key and evaluate(ctx, key), evaluate(ctx, value))
        for key, value in zip(node.keys, node.values, strict=True)
    ]
    pairs: list[tuple[Value, Value]] = []
    for key, value in entries:
        found = [(key, value)] if key else containers.fixed_entries(ctx, value)
        if found is None:
            break
        pairs += found
    else:
        return containers.make_dict(ctx, pairs)
    result = containers.make_dict(ctx, [], "grown")
    for key, value in entries:
        if key:
            containers.set_item(ctx, result, key, value)
        else:
            calls.call(ctx, known(mappings.update), [result, value])
    return result


def _text(ctx: Context, node: ast.JoinedStr) -> Value:
    """An f-string. It is made while compiling if its parts are few texts, or constants."""
    values = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            spec = evaluate(ctx, part.format_spec) if part.format_spec else known("")
            values += [evaluate(ctx, part.value), known(part.conversion), spec]
        else:
            values += [evaluate(ctx, part), known(-1), known("")]

    def run(*found: Value) -> Value:
        if not all(map(calls.is_plain, found)):
            return TEXT
        given = [python_value(value.type) for value in found]
        conversions: dict[int, Any] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
        parts = (
            format(conversions[conversion](value) if conversion > 0 else value, spec)
            for value, conversion, spec in zip(given[::3], given[1::3], given[2::3], strict=True)
        )
        return known("".join(parts))

    options = [options_of(value.type) for value in values]
    are_constant = all(is_constant(option) for each in options for option in each)
    is_few = sum(len(each) > 1 for each in options) <= 1
    return ctx.split(values, run) if are_constant and is_few else TEXT


def closure(ctx: Context, node: Any) -> Value:
    """A lambda, a nested function or a generator expression, with the scope that it reads."""
    defaults = {}
    if arguments := getattr(node, "args", None):
        names = [argument.arg for argument in arguments.posonlyargs + arguments.args]
        pairs = [
            *zip(names[len(names) - len(arguments.defaults) :], arguments.defaults, strict=True)
        ]
        pairs += zip([x.arg for x in arguments.kwonlyargs], arguments.kw_defaults, strict=True)
        defaults = {name: evaluate(ctx, default) for name, default in pairs if default}
    if defaults or node not in ctx.frame.closures:
        ctx.frame.closures[node] = Closure(node, ctx.frame, defaults)
    return known(ctx.frame.closures[node])


def _call(ctx: Context, node: ast.Call) -> Value:
    function = evaluate(ctx, node.func)
    if function == known(super) and not node.args:
        return _super(ctx, ctx.frame)
    arguments = _items(ctx, node.args)
    keywords = {}
    for keyword in node.keywords:
        value = evaluate(ctx, keyword.value)
        if keyword.arg:
            keywords[keyword.arg] = value
        elif (entries := containers.fixed_entries(ctx, value)) is not None:
            keywords |= {key.type.value: item for key, item in entries}
        elif value == POISON:
            raise Reported
        else:
            raise Obstacle("the keys after ** vary", "Write the arguments out.")
    return calls.call(ctx, function, arguments, keywords)


def _super(ctx: Context, frame: Frame) -> Value:
    code = frame.function.__code__
    start = attributes.outer_name(ctx, frame.function, "__class__")
    return group(attributes.Super, [start, _name(ctx, ast.Name(code.co_varnames[0]))])


def is_iterator(value: Value) -> bool:
    return isinstance(value.type, Group) and value.type.kind in sequences.ITERATORS


def parts_of(ctx: Context, value: Value, count: int) -> list[Value]:
    """A value's items, for an assignment to `count` names."""
    is_listed = isinstance(value.type, Group) and value.type.kind is tuple
    if is_listed and len(value.type.items) == count:
        return members(value)
    return [POISON] * count if value == POISON else sequences.unpack(ctx, value, count)


_EXPRESSIONS: dict[type, Callable[[Context, Any], Value]] = {
    ast.Constant: lambda ctx, node: known(node.value),
    ast.Name: _name,
    ast.NamedExpr: _named,
    ast.Attribute: lambda ctx, node: attributes.get(ctx, evaluate(ctx, node.value), node.attr),
    ast.UnaryOp: _unary,
    ast.BinOp: _binary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _choice,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.List: _display,
    ast.Tuple: _display,
    ast.Set: _display,
    ast.Dict: _dict,
    ast.JoinedStr: _text,
    ast.Lambda: closure,
    ast.Call: _call,
    ast.GeneratorExp: lambda ctx, node: comprehensions.generator(ctx, node),
    ast.ListComp: lambda ctx, node: comprehensions.collected(ctx, node, list),
    ast.SetComp: lambda ctx, node: comprehensions.collected(ctx, node, set),
    ast.DictComp: lambda ctx, node: comprehensions.collected(ctx, node, dict),
}
