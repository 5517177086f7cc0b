"""The deterministic policy as one C99 header, which allocates nothing and needs only libm."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jinja2
import numpy as np
import torch
from absl import logging
from torch import Tensor

from trainer.accelerate.c_source.function import as_c
from trainer.accelerate.graph import UnsupportedError
from trainer.deploy.deployed import (
    STATE_IN,
    Deployed,
    Exported,
    expected_outputs,
    random_inputs,
    require_same,
    statistics_not_included,
)
from trainer.envs.spaces import Leaf
from trainer.envs.spec import MASK
from trainer.errors import ConfigError, RunError
from trainer.networks.policy import Policy

LINKING = [] if sys.platform == "win32" else ["-lm"]
_TRIAL_ROWS = 64
_MOST_STACK_BYTES = 16_384
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainer.deploy", ""),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def to_c(policy: Policy, wrappers: list[str]) -> Exported:
    """The header. Where there is a C compiler, it has been run and compared with the policy."""
    example = random_inputs(policy, 1)
    deployed = Deployed(policy, list(example)).eval()
    by_name = {leaf.name: leaf for leaf in policy.spec.observations}
    leaves = [by_name[name] for name in example if name in by_name]
    arguments = _as_arguments(example, leaves)
    has_state = "state" in arguments

    def step(observation: Tensor, *others: Tensor) -> list[Tensor]:
        parts = observation.split([leaf.size for leaf in leaves], 1)
        by_leaf = [part.reshape(1, *leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        outputs = [output.float().flatten() for output in deployed(*by_leaf, *others)]
        count = len(policy.spec.actions)
        return [torch.cat(outputs[:count]), *outputs[count:]]

    try:
        function = as_c(step, arguments, ["action", "state"][: 1 + has_state], "policy_weights_")
    except UnsupportedError as error:
        raise ConfigError(
            f"This policy cannot be written as C: {error}. Export it as .onnx instead."
        ) from None
    notes = {"Wrappers that are not included": wrappers} if wrappers else {}
    if (statistics := statistics_not_included(policy)) != "{}":
        notes["Their statistics"] = json.loads(statistics)
    header = _TEMPLATES.get_template("policy.h.jinja").render(
        function=function,
        observations=_table(leaves),
        actions=_table(policy.spec.actions),
        sizes={name: array.size for name, array in arguments.items()},
        action_size=policy.spec.action_size,
        is_small=function.temporary_bytes <= _MOST_STACK_BYTES,
        notes={label: _as_comment(value) for label, value in notes.items()},
    )
    was_run = _require_same_actions(header, policy, leaves)
    sizes = f"{function.constant_bytes:,} bytes of weights"
    work = f"works in {function.temporary_bytes:,}"
    return Exported(header.encode(), was_run, f"Call policy_act. It has {sizes}, and {work}.")


def _as_arguments(inputs: dict[str, np.ndarray], leaves: list[Leaf]) -> dict[str, np.ndarray]:
    """A batch of a model's inputs as those of the C function, each [batch, entry]."""
    parts = [inputs[leaf.name].reshape(-1, leaf.size) for leaf in leaves]
    arguments = {"observation": np.concatenate(parts, 1).astype(np.float32)}
    if MASK in inputs:
        arguments["mask"] = inputs[MASK]
    if STATE_IN in inputs:
        arguments["state"] = inputs[STATE_IN]
    return arguments


def _table(leaves: list[Leaf]) -> list[str]:
    """For each leaf, a line that says where it lies."""
    ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
    return [
        f"[{end - leaf.size}] to [{end - 1}]: {_as_comment(leaf.name)}, "
        f"{type(leaf.space).__name__} of shape {list(leaf.shape)}"
        for leaf, end in zip(leaves, ends, strict=True)
    ]


def _as_comment(value: object) -> str:
    """JSON on one line, with nothing that could end a comment or be a trigraph."""
    return json.dumps(value).replace("*", r"\u002a").replace("?", r"\u003f")


def c_compiler() -> list[str] | None:
    """The command of a C compiler that takes GCC's options, if there is one."""
    if named := os.environ.get("CC"):
        return [named] if shutil.which(named) else shlex.split(named)
    found = filter(None, map(shutil.which, ("cc", "gcc", "clang")))
    return next(([path] for path in found if _works(path)), None)


def _works(compiler: str) -> bool:
    """A Mac without the developer tools has a `cc` that only offers to install them."""
    return not subprocess.run([compiler, "--version"], capture_output=True, check=False).returncode


def run_header(header: str, arguments: dict[str, np.ndarray], compiler: list[str]) -> np.ndarray:
    """Compile a header, and return its action and then its next state for each row of inputs."""
    program = _TEMPLATES.get_template("trial.c.jinja").render(names=list(arguments))
    rows = np.concatenate(list(arguments.values()), 1, dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "policy.h").write_text(header, "ascii")
        Path(folder, "trial.c").write_text(program, "ascii")
        rows.tofile(Path(folder, "inputs"))
        flags = "-std=c99 -O1 -Wall -Wextra -pedantic trial.c -o trial.exe".split()
        flags += LINKING
        for command in ([*compiler, *flags], [str(Path(folder, "trial.exe"))]):
            try:
                subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise RunError(
                    f"The header could not be tried, so nothing was written: {error}\n"
                    f"{getattr(error, 'stderr', '')}Set CC to a compiler for this machine."
                ) from None
        return np.fromfile(Path(folder, "outputs"), np.float32).reshape(len(rows), -1)


def _require_same_actions(header: str, policy: Policy, leaves: list[Leaf]) -> bool:
    """Returns whether there was a compiler to try it with."""
    if (compiler := c_compiler()) is None:
        logging.warning("There is no C compiler here, so the header has not been tried.")
        return False
    inputs = random_inputs(policy, _TRIAL_ROWS)
    results = run_header(header, _as_arguments(inputs, leaves), compiler)
    for name, expected in expected_outputs(policy, inputs).items():
        got, results = np.split(results, [expected[0].size], 1)
        require_same(got.reshape(expected.shape).astype(expected.dtype), expected, name, "C header")
    return True
