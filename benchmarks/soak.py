"""Kill runs at random moments, resume them, and compare each with a plain one left alone."""

import argparse
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ENTRY, ROOT

_COMMON = ["train_rl.checkpoint_every = 1", "train_rl.eval_episodes = 2", "train_rl.n_epochs = 30"]
# Between them: workers that act, compiled loops of updates, a compiled rollout, and learning during
# a step. The run that is left alone takes its steps one by one on DummyVecEnv, with one thread.
_RUNS = {
    "configs/ppo_cartpole.gin": ["train_rl.steps_per_epoch = 2048"],
    "configs/rainbow_cartpole.gin": ["train_rl.steps_per_epoch = 256", "DQN.gradient_steps = 16"],
    "configs/sac_pendulum.gin": [
        "train_rl.steps_per_epoch = 70",
        "SAC.buffer_size = 700",
        "train_rl.n_envs = 1",
        "SAC.train_freq = 1",
        "SAC.gradient_steps = 1",
    ],
    "examples/coin_grid.gin": [
        "train_rl.steps_per_epoch = 16384",
        "train_rl.vec_env_class = @NativeVecEnv",
    ],
}
_PLAIN = ["--vec_env_class=DummyVecEnv", "--num_threads=1"]


def _start(config: str, folder: Path, *flags: str) -> subprocess.Popen[str]:
    flags += f"--config_file={ROOT / config}", f"--output_dir={folder}"
    flags += tuple(f"--config={binding}" for binding in _COMMON + _RUNS[config])
    return subprocess.Popen(
        [*ENTRY, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _outcome(folder: Path) -> tuple[list[dict[str, float]], bytes]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    numbers = [{k: v for k, v in row.items() if not k.startswith("timing/")} for row in rows]
    return numbers, max(folder.glob("checkpoints/epoch-*/policy.safetensors")).read_bytes()


def _disturb(process: subprocess.Popen[str], folder: Path, rng: random.Random) -> str | None:
    """Stops the run, and says how; None if it finished first."""
    how = rng.choice(["SIGKILL", "SIGKILL", "SIGKILL while saving", "SIGTERM", "SIGINT"])
    cue = rng.choice(["Watch it", "epoch", "epoch"])  # while it warms up, or in full flow
    next((line for line in process.stdout or () if line.startswith(cue)), None)
    time.sleep(rng.uniform(0, 0.25))
    partial = folder / "checkpoints" / ".partial"
    while "saving" in how and process.poll() is None and not os.path.exists(partial):
        time.sleep(0.0002)
    process.send_signal(getattr(signal, how.split()[0]))
    output = process.communicate()[0]
    if process.returncode in (1, 2) or "warning:" in output:
        sys.exit(f"A resumed run failed or warned:\n{output}")
    return how if process.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, runs = random.Random(arguments.seed), 0
    kills: list[str] = []
    with tempfile.TemporaryDirectory() as root:
        while len(kills) < arguments.kills:
            config = list(_RUNS)[(runs + arguments.seed) % len(_RUNS)]
            whole, folder = Path(root, Path(config).stem), Path(root, str(runs))
            if not whole.exists():
                _start(config, whole, *_PLAIN).communicate()
            most = min(len(kills) + math.ceil(arguments.kills / len(_RUNS)), arguments.kills)
            while len(kills) < most and (how := _disturb(_start(config, folder), folder, rng)):
                kills.append(how)
            _start(config, folder).communicate()
            if _outcome(folder) != _outcome(whole):
                sys.exit(f"DIFFERENT: {config}, after {len(kills)} kills")
            runs += 1
            print(f"{config}: equal, {len(kills)} kills so far", flush=True)
    counts = ", ".join(f"{kills.count(how)} {how}" for how in sorted(set(kills)))
    print(f"{len(kills)} kills ({counts}) over {runs} runs: none lost, none different")


if __name__ == "__main__":
    main()
