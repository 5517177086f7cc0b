"""The syntax tree of a function, from the file that it was loaded from."""

import ast
import dis
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from trainer.envs.compiler.obstacles import Obstacle

Definition = ast.FunctionDef | ast.Lambda

# Their Python leads only to what cannot be compiled, so the user's call is the obstacle.
_FOREIGN = sys.stdlib_module_names | set(
    "numpy pandas polars scipy sklearn torch jax tensorflow numba gin absl matplotlib networkx "
    "pygame cv2 PIL mujoco Box2D pybullet".split()
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PLUMBING = (
    *("trainer.envs.compiler.", "trainer.envs.taps"),
    *("gymnasium.core", "gymnasium.spaces", "gymnasium.utils", "gymnasium.vector"),
)
_OPERATORS = (dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"])
_found: dict[CodeType, Definition] = {}


def is_foreign(thing: Any) -> bool:
    """Whether a function or a class is from a library whose source the compiler does not read."""
    module = thing.__globals__.get("__name__") if isinstance(thing, FunctionType) else None
    return is_foreign_module(str(module or thing.__module__))


def is_foreign_module(name: str) -> bool:
    if name.partition(".")[0] not in _FOREIGN:
        return False
    # A user's file may have the name of a library, as `queue.py` or `test.py` has.
    file = getattr(sys.modules.get(name), "__file__", None)
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard and file) or str(file).startswith(_STANDARD_LIBRARY)


def is_ours(function: FunctionType) -> bool:
    """Whether a function is plumbing, ours or Gymnasium's, which messages leave out."""
    return str(function.__globals__.get("__name__")).startswith(_PLUMBING)


def definition_of(function: FunctionType) -> Definition:
    """The `def` or `lambda` that made a function."""
    code = function.__code__
    if code not in _found:
        _found[code] = _find(code, function.__globals__, is_ours(function))
    return _found[code]


def _find(code: CodeType, namespace: dict[str, object], is_plumbing: bool) -> Definition:
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, namespace)
    if not lines:
        raise Obstacle(
            f"the source of `{code.co_qualname}` cannot be found", "Define it in a .py file."
        )
    is_installed = is_plumbing or str(namespace.get("__name__")).startswith("gymnasium.")
    try:
        if is_installed and code.co_name != "<lambda>":
            definitions = _parse_one(lines, code)
        else:
            definitions, outlines = _parse("".join(lines), code.co_filename)
            is_rewritten = any(name.startswith("@") for name in code.co_varnames)  # by pytest
            if not is_rewritten and _outline(code) not in outlines:
                definitions = []
    except SyntaxError:
        definitions = []
    starts_here = [node for node in definitions if _first_line(node) == code.co_firstlineno]
    found = [node for node in starts_here if _holds(node, code)]
    if not found:
        raise Obstacle(
            f"{code.co_filename} has changed since `{code.co_qualname}` was loaded from it",
            "Start Python again.",
        )
    return found[-1]  # of nested lambdas, the innermost that holds all of its code


def _parse_one(lines: list[str], code: CodeType) -> list[Definition]:
    """Parse only the lines of one function, which is quicker than a whole file."""
    first = code.co_firstlineno - 1
    margin = len(lines[first]) - len(lines[first].lstrip())
    last = max(line or 0 for _, line, _, _ in code.co_positions())
    while last < len(lines) and not lines[last][: margin + 1].strip(" )\n"):
        last += 1
    opening = ["\n"] * first
    if margin:
        opening[-1] = "if True:\n"
    tree = ast.parse("".join(opening + lines[first:last]))
    definitions: list[Definition] = []
    _gather(tree, code.co_qualname.partition(".")[0], definitions)
    return definitions


@functools.lru_cache(maxsize=64)
def _parse(text: str, file: str) -> tuple[list[Definition], set[tuple[object, ...]]]:
    """A file's functions, and the outline of the code of each."""
    tree = ast.parse(text, file)
    module = compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    definitions: list[Definition] = []
    _gather(tree, "", definitions)
    return definitions, {_outline(code) for code in _nested(module)}


def _gather(node: ast.AST, owner: str, definitions: list[Definition]) -> None:
    """List the functions under a node, and mangle private attributes as Python does."""
    if isinstance(node, ast.ClassDef):
        owner = node.name.lstrip("_")
    elif isinstance(node, ast.FunctionDef | ast.Lambda):
        definitions.append(node)
    elif isinstance(node, ast.Attribute) and owner:
        is_private = node.attr.startswith("__") and not node.attr.endswith("__")
        node.attr = f"_{owner}{node.attr}" if is_private else node.attr
    for child in ast.iter_child_nodes(node):
        _gather(child, owner, definitions)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outline(code: CodeType) -> tuple[object, ...]:
    """What nearly any edit changes, and the way in which a file is compiled does not."""
    numbers = tuple(repr(x) for x in code.co_consts if isinstance(x, int | float))
    instructions = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    operators = tuple(pair for pair in instructions if pair[0] in _OPERATORS)
    return code.co_firstlineno, code.co_names, code.co_varnames, numbers, operators


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _holds(node: Definition, code: CodeType) -> bool:
    """Whether a node has the function's name, or is a lambda whose body spans its code."""
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    start = node.body.lineno, node.body.col_offset
    end = node.body.end_lineno, node.body.end_col_offset
    return code.co_name == "<lambda>" and all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if end_column and (line, column) != (end_line, end_column)
    )


@functools.cache
def assigned_names(*nodes: ast.AST) -> tuple[str, ...]:
    """The variables that these nodes bind, leaving out those of scopes inside them."""
    names: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.FunctionDef | ast.MatchAs | ast.ExceptHandler) and node.name:
            names.append(node.name)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        if not isinstance(node, ast.FunctionDef | ast.Lambda | ast.comprehension):
            names += assigned_names(*ast.iter_child_nodes(node))
    return tuple(dict.fromkeys(names))
