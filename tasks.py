"""Set up .venv, and then train, test or lint in it. It needs only Python 3.11 or newer.

python tasks.py train
"""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).absolute().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if sys.platform == "win32" else "bin")
FOR_TRAINING = ["requirements.txt"]
FOR_DEVELOPING = ["requirements.txt", "requirements-dev.txt"]
TRAINING = (
    "python rl_trainer.py --config_file=configs/ppo_acrobot.gin --train_batch_size=32 "
    "--output_dir=runs/ppo_acrobot --alsologtostderr"
)
# For each task, the requirements that it installs and the commands that it runs.
TASKS = {
    "train": (FOR_TRAINING, [TRAINING]),
    "test": (FOR_DEVELOPING, ["python -m pytest -q -n auto --maxprocesses 8"]),
    "lint": (FOR_DEVELOPING, ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
    "install": (FOR_DEVELOPING, []),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Set up .venv, and run a task in it.")
    parser.add_argument("task", choices=TASKS)
    requirements, commands = TASKS[parser.parse_args().task]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Python 3.11 or newer is needed, and this is {sys.version.split()[0]}.")
    if not (VENV / "pyvenv.cfg").exists() or not any(PROGRAMS.glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
    for name in requirements:
        install(name)
    for command in commands:
        run(command)


def install(name: str) -> None:
    """Install a requirements file, unless .venv has had it as it is now."""
    wanted, installed = (ROOT / name).read_bytes(), VENV / f"installed-{name}"
    if not installed.exists() or installed.read_bytes() != wanted:
        print(f"Installing {name} into .venv", flush=True)
        run(f"python -m pip install -q -r {name}")
        installed.write_bytes(wanted)


def run(command: str) -> None:
    """Run one of .venv's programs, and leave with its status if it fails."""
    program, *arguments = command.split()
    with subprocess.Popen([str(PROGRAMS / program), *arguments], cwd=ROOT) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # The program has it too, and may be saving.
                continue
    if process.returncode:
        sys.exit(process.returncode)


if __name__ == "__main__":
    main()
