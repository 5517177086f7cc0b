"""Contenders as processes that stay up and take turns, so that each starts and warms up once.

A request is a line of JSON on the standard input, and a reply is one on the standard output.
Peers' interpreters import this file, so it needs only the standard library.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[1]
ENTRY = [sys.executable, str(ROOT / "rl_trainer.py")]
_PEERS = ROOT / ".venv" / "benchmarks"
_MARK = "benchmark reply: "  # libraries print too
_INSTALL = "`make peers` installs it"
_CLOSE_SECONDS = 20
_LINES_SHOWN = 30


class Unavailable(Exception):
    """Why a contender has no figure: it is not installed, or it has no such feature."""


class Failed(Exception):
    """A contender broke."""


def output_of(command: Sequence[str], **options: Any) -> str:
    """What a command that runs to its end prints. The `options` are those of `subprocess.run`."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise Failed(f"{shlex.join(command)} failed:\n{done.stderr.strip()}")
    return done.stdout


def add_interpreter_option(parser: argparse.ArgumentParser, name: str, holds: str) -> None:
    parser.add_argument(
        f"--{name}-python",
        type=lambda text: Path(text).expanduser().absolute(),  # resolving would leave the venv
        default=_PEERS / name / "bin" / "python",
        metavar="PATH",
        help=f"the interpreter that has {holds} (default: .venv/benchmarks/{name}/bin/python)",
    )


class Child:
    """`python -m module arguments`. Its temporary files go when it is closed."""

    def __init__(self, python: Path | str, module: str, arguments: Sequence[str] = ()) -> None:
        if not Path(python).is_file():
            raise Unavailable(f"not installed; {_INSTALL}")
        self._scratch = tempfile.TemporaryDirectory(prefix="benchmark-")
        self._errors = Path(self._scratch.name, "errors.txt")
        self.started = time.time()
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [python, "-m", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=ROOT,
                env=os.environ | {"TMPDIR": self._scratch.name},
            )
        self.pid = self._process.pid

    def ask(self, request: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):  # reading says why
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.read()

    def read(self) -> Any:
        printed: collections.deque[str] = collections.deque(maxlen=_LINES_SHOWN)
        for line in self._process.stdout or ():
            if _MARK not in line:
                printed.append(line)  # such as a compiler's errors
                continue
            kind, value = json.loads(line.partition(_MARK)[2])
            if kind == "value":
                return value
            raise Unavailable(value) if kind == "unavailable" else Failed("".join(printed) + value)
        status, lines = self._process.wait(), self._errors.read_text(errors="replace").splitlines()
        raise Failed("\n".join([*lines[-_LINES_SHOWN:], f"it ended with status {status}"]))

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_CLOSE_SECONDS)  # the end of its input stops it
        except (subprocess.TimeoutExpired, ValueError):  # ValueError: closed before
            self._process.kill()
            self._process.wait()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def requests() -> Iterator[Any]:
    return map(json.loads, sys.stdin)


def reply(value: Any, kind: str = "value") -> None:
    print(_MARK + json.dumps([kind, value]), flush=True)


@contextlib.contextmanager
def replying_to_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        reply(f"{error.name} is not installed; {_INSTALL}", "unavailable")
    except Unavailable as error:
        reply(str(error), "unavailable")
    except Exception:
        reply(traceback.format_exc().strip(), "failed")


def versions(*packages: str) -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def build_cache(name: str) -> str:
    """A peer's compiled code stays in its environment, and goes with it."""
    folder = Path(sys.prefix, "builds", name)
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder)
