"""How much code there is to read: python -m benchmarks.lines

A line of code is one that is not blank, a comment or a docstring. Imports count.

The path from flag to gradient is measured, not chosen. A real command is traced from `main` to the
end of the first cycle that takes a gradient step. Every file in which a function ran counts whole,
less the functions that did not run, and less the classes none of whose methods did. The accelerator
is off and left out, numba is off so that its functions are seen, and environments are stepped in
the trainer's process.
"""

import ast
import collections
import contextlib
import io
import json
import os
import sys
import tempfile
import tokenize
from collections.abc import Collection, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from benchmarks.processes import ROOT, output_of
from benchmarks.results import table

Ran = dict[str, list[int]]  # by file, the first line of each function that ran

_SHORT_RUNS = {  # of an algorithm on its defaults, but for what makes the first cycle come soon
    "PPO": ["PPO.n_steps = 256", "PPO.n_epochs = 1"],
    "SAC": ["SAC.learning_starts = 254"],
}
_BINDINGS = [
    "env_name = 'Pendulum-v1'",
    "total_steps = 256",
    "eval_every = 0",
    "accelerate = False",
]
_PARTS = {  # A file belongs to the first part that has a prefix of its path.
    "`algorithms/`": ("trainer/algorithms/",),
    "`networks/`": ("trainer/networks/",),
    "`experience/`": ("trainer/experience/",),
    "`envs/`": ("trainer/envs/",),
    "`training.py`, `loop/`": ("trainer/training.py", "trainer/loop/"),
    "Flags, gin and the rest of `run/`": ("",),
}
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def code_lines(source: str, ran: Collection[int] | None = None) -> int:
    """With `ran`, the first lines of functions, the other functions are left out."""
    lines: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.string and token.type not in _NOT_CODE:
            lines.update(range(token.start[0], token.end[0] + 1))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            if ast.get_docstring(node) is not None:
                lines.difference_update(_span(node.body[0]))
            if ran is not None and (starts := list(_function_starts(node))):
                unused = not isinstance(node, ast.Module) and set(starts).isdisjoint(ran)
                lines.difference_update(_span(node) if unused else ())
    return len(lines)


def _span(node: Any) -> range:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    return range(first, node.end_lineno + 1)


def _function_starts(node: ast.AST) -> Iterator[int]:
    return (_span(part).start for part in ast.walk(node) if isinstance(part, ast.FunctionDef))


def trace(algorithm: str) -> dict[str, Ran]:
    """What ran on the whole 'path', and in a 'cycle' of collecting and learning."""
    command = [sys.executable, "-m", "benchmarks.lines", algorithm]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    return json.loads(output_of(command, cwd=ROOT, env=environment))


def _trace_here(algorithm: str) -> dict[str, Ran]:
    import rl_trainer
    from trainer.configuring import load_public_names
    from trainer.networks.optimizer import Optimizer
    from trainer.training import _Loop

    load_public_names()  # Importing is not on the path.
    path, cycle = set[Any](), set[Any]()
    in_cycle = False

    def watch(frame: FrameType, event: str, _: Any) -> None:
        nonlocal in_cycle
        if frame.f_code is _Loop.cycle.__code__ and event in ("call", "return"):
            in_cycle = event == "call"
            if not in_cycle and Optimizer.step.__code__ in cycle:
                sys.setprofile(None)
        if event == "call":
            path.add(frame.f_code)
            if in_cycle:
                cycle.add(frame.f_code)

    bindings = [f"train_rl.{text}" for text in [f"algorithm = @{algorithm}", *_BINDINGS]]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        sys.argv[1:] = [f"--config={text}" for text in bindings + _SHORT_RUNS[algorithm]]
        sys.argv += ["--n_envs=1", "--vec_env_class=DummyVecEnv", f"--output_dir={folder}/run"]
        sys.setprofile(watch)
        with contextlib.suppress(SystemExit):
            rl_trainer.main()
    if sys.getprofile():
        sys.exit("It took no gradient step.")
    return {"path": _by_file(path), "cycle": _by_file(cycle)}


def _by_file(codes: set[Any]) -> Ran:
    ran: Ran = collections.defaultdict(list)
    for code in codes:
        name = Path(os.path.relpath(Path(code.co_filename).resolve(), ROOT)).as_posix()
        if name.startswith(("trainer/", "rl_trainer.py")) and "/accelerate/" not in name:
            ran[name].append(code.co_firstlineno)
    return ran


def by_part(ran: Ran) -> dict[str, int]:
    counts = dict.fromkeys(_PARTS, 0)
    for name, starts in ran.items():
        part = next(part for part, prefixes in _PARTS.items() if name.startswith(prefixes))
        counts[part] += code_lines((ROOT / name).read_text("utf-8"), starts)
    return counts | {"Total": sum(counts.values())}


def main() -> None:
    sizes = {
        f"`{path.name}`": code_lines(path.read_text("utf-8"))
        for path in sorted(ROOT.glob("trainer/algorithms/[!_]*.py"))
    }
    print(table(["under `algorithms/`", "lines"], [[name, f"{n:,}"] for name, n in sizes.items()]))
    print()
    columns = {
        f"{algorithm}: {extent}": by_part(ran)
        for algorithm in _SHORT_RUNS
        for extent, ran in trace(algorithm).items()
    }
    rows = [
        [part, *(f"{counts[part]:,}" for counts in columns.values())] for part in [*_PARTS, "Total"]
    ]
    print(table(["part", *columns], rows))


if __name__ == "__main__":
    print(json.dumps(_trace_here(sys.argv[1]))) if sys.argv[1:] else main()
