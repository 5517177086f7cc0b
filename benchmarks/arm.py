"""Run the compiler's tests and a short training on 64-bit Arm, under emulation.

It needs Debian's apt, dpkg and qemu-user-static, on any processor. It installs nothing: Debian's
arm64 Python and the wheels are unpacked into a folder, which a later run uses again.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import ROOT

_EMULATOR = "qemu-aarch64-static"
_PYTHON = "3.11"  # Debian 12's
_TORCH = "2.9.1"  # the last release whose Arm wheel needs no CUDA
_TESTS = [f"tests/accelerate/test_{name}.py" for name in ("compiler", "functions", "rules")]
_TRAINING = [
    "--config_file=ppo_cartpole.gin",
    "--vec_env_class=NativeVecEnv",
    "--config=train_rl.total_steps = 16384",
    "--config=train_rl.steps_per_epoch = 4096",
    "--config=train_rl.eval_every = 0",
]


def _unpack_python(folder: Path) -> None:
    """Download it with a state of apt's own, so that the system's packages stay as they are."""
    state, archives = folder / "apt", folder / "apt" / "archives"
    for part in ("lists", "archives"):
        (state / part / "partial").mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    packages = [f"python{_PYTHON}", "libstdc++6", "libgomp1"]
    subprocess.run(
        [*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True
    )
    for archive in archives.glob("*.deb"):
        subprocess.run(["dpkg", "-x", archive, folder / "root"], check=True)


def _unpack_wheels(folder: Path) -> None:
    pins = (ROOT / "requirements.txt").read_text("utf-8").splitlines()
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--upgrade"]
    pip += [*platforms, "--platform=manylinux2014_aarch64", f"--python-version={_PYTHON}"]
    pip += [f"--target={folder / 'wheels'}"]
    # Pip reads a requirement's markers for this machine, on which torch would bring CUDA.
    subprocess.run([*pip, "--no-deps", f"torch=={_TORCH}"], check=True)
    others = [pin for pin in pins if not pin.startswith(("#", "torch=="))]
    subprocess.run([*pip, *others, "fsspec", "networkx", "psutil", "pytest", "sympy"], check=True)


def _interpreter(folder: Path) -> list[str]:
    """The command of Arm's Python, once all that it needs is in the folder."""
    if not (folder / "ready").exists():
        _unpack_python(folder)
        _unpack_wheels(folder)
        (folder / "ready").touch()
    root = folder / "root"
    return [
        _EMULATOR,
        "-cpu",
        "neoverse-n1",
        "-L",
        str(root),
        str(root / f"usr/bin/python{_PYTHON}"),
    ]


def _learns(python: list[str], environment: dict[str, str]) -> bool:
    """Whether PPO, on a compiled CartPole, doubles its return with no fallback to eager torch."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*python, "rl_trainer.py", *_TRAINING, f"--output_dir={folder}"]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
        print(done.stdout + done.stderr)
        if done.returncode or "eager" in done.stderr:
            return False
        lines = Path(folder, "metrics.jsonl").read_text("utf-8").splitlines()
    returns = [json.loads(line)["train/episode_return"] for line in lines]
    return returns[-1] > 2 * returns[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm", description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / ".venv" / "arm")
    parser.add_argument("--tests", nargs="*", default=_TESTS, help=f"default: {shlex.join(_TESTS)}")
    options = parser.parse_args()
    if not shutil.which(_EMULATOR):
        parser.error(f"{_EMULATOR} is missing: apt-get install qemu-user-static")
    folder = options.folder.absolute()
    python = _interpreter(folder)
    environment = os.environ | {"PYTHONPATH": str(folder / "wheels"), "PYTHONNOUSERSITE": "1"}

    results = {"the training": _learns(python, environment)}
    if options.tests:
        command = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options.tests]
        results["the tests"] = not subprocess.call(command, cwd=ROOT, env=environment)
    for name, has_passed in results.items():
        print(f"On Arm, {name} {'passed' if has_passed else 'FAILED'}.")
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
