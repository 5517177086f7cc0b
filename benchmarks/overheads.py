"""Start-up, memory, waiting environments, replay and checkpoints: the costs around training."""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.processes import ENTRY
from benchmarks.workloads import DEFAULT, NATIVE


class Waiting(gym.Env):
    """Like a simulator behind a socket."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def __init__(self, build: float = 0.0, step: float = 0.0) -> None:
        time.sleep(build)
        self._pause = step

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(self._pause)
        return np.zeros(4, np.float32), 0.0, False, False, {}


def _train(folder: str, config: str, *bindings: str) -> subprocess.Popen[str]:
    flags = [
        f"--config_file={config}",
        f"--output_dir={folder}",
        *(f"--config={b}" for b in bindings),
    ]
    return subprocess.Popen(
        [*ENTRY, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


def _rows(folder: str) -> list[dict[str, float]]:
    return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def _memory_by_epoch(process: subprocess.Popen[str]) -> list[float]:
    """The summed proportional set size of all its processes, in MB."""
    root, sizes = psutil.Process(process.pid), []
    for line in process.stdout or ():
        if line.startswith("epoch"):
            try:
                sizes.append(
                    sum(p.memory_full_info().pss for p in [root, *root.children(True)]) / 1e6
                )
            except psutil.Error:  # the run has just ended
                break
    process.wait()
    return sizes[:-1]


def _seconds_to_learn(config: str, backend: str) -> float:
    """From the command to the end of its first cycle that learns."""
    steps = 1 if config.startswith("ppo") else 101  # SAC's learning starts after 100
    bindings = f"train_rl.steps_per_epoch = {steps}", f"train_rl.vec_env_class = @{backend}"
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = _train(folder, config, *bindings)
        next(line for line in process.stdout or () if line.startswith("epoch"))
        seconds = time.perf_counter() - started
        process.terminate()
        process.wait()
    return seconds


def startup() -> None:
    """Until one cycle of collecting and learning is done, so capture and compiling count."""
    bare = []
    for config, backend in itertools.product(
        ("ppo_acrobot.gin", "sac_pendulum.gin"), (DEFAULT, NATIVE)
    ):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        bare.append(time.perf_counter() - started)
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        ):
            first, *later = (_seconds_to_learn(config, backend) for _ in range(4))
        print(
            f"{config} on {backend}: first learns at {statistics.median(later):.2f} s, "
            f"and at {first:.2f} s with an empty cache"
        )
    print(f"import torch: {statistics.median(bare):.2f} s")


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = _memory_by_epoch(
            _train(folder, "ppo_acrobot.gin", "train_rl.total_steps = 3276800")
        )
    print(
        f"ppo_acrobot.gin: {sizes[19]:.0f} MB at its usual end, "
        f"{sizes[-1]:.0f} MB at ten times that"
    )


def waiting() -> None:
    import trainer
    from trainer.envs.factory import EnvFactory

    started = time.perf_counter()
    with trainer.SubprocVecEnv(EnvFactory(Waiting, {"build": 3.0}), 12) as envs:
        envs.reset(0)
        print(
            f"12 environments that take 3 s to build: "
            f"ready in {time.perf_counter() - started:.1f} s"
        )
    with tempfile.TemporaryDirectory() as folder:
        bindings = [
            "env_class = 'benchmarks.overheads:Waiting'",
            "env_kwargs = {'step': 0.02}",
            "n_envs = 12",
        ]
        bindings += ["steps_per_epoch = 1", "n_epochs = 3", "eval_every = 0"]
        _train(folder, "ppo_acrobot.gin", *(f"train_rl.{b}" for b in bindings)).communicate()
        print(
            f"12 that sleep 20 ms a step: "
            f"PPO trains at {_rows(folder)[-1]['timing/fps']:.0f} steps/s"
        )


def overlap() -> None:
    """The environments are made to wait as long as the updates take."""
    import trainer

    def run(algorithm: Any, n_envs: int, steps: int, pause: float, mode: bool) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
            return trainer.train_rl(
                folder,
                env_class=Waiting,
                env_kwargs={"step": pause},
                vec_env_class=functools.partial(trainer.SubprocVecEnv, n_workers=n_envs),
                algorithm=algorithm,
                n_envs=n_envs,
                steps_per_epoch=steps,
                n_epochs=2,
                eval_every=0,
                async_mode=mode,
            ).metrics

    ppo = functools.partial(trainer.PPO, n_steps=64, hidden_sizes=(256, 256))
    for name, algorithm, n_envs, steps in (("PPO", ppo, 4, 4096), ("SAC", trainer.SAC, 1, 520)):
        pause = run(algorithm, n_envs, steps, 0, False)["timing/update_time"] * n_envs / steps
        usual, overlapped = (run(algorithm, n_envs, steps, pause, mode) for mode in (False, True))
        print(
            f"{name}, with a step of {1e3 * pause:.1f} ms: {usual['timing/fps']:,.0f} steps/s, and "
            f"{overlapped['timing/fps']:,.0f} with --async_mode"
        )


def replay() -> None:
    """A million transitions of Hopper's shapes, in episodes of 200 steps."""
    from stable_baselines3.common.buffers import ReplayBuffer

    import trainer
    from trainer.algorithms.core.algorithm import Setup
    from trainer.envs.spec import EnvSpec
    from trainer.envs.vector.base import Step

    spaces, size = (gym.spaces.Box(-9, 9, (11,), np.float64), gym.spaces.Box(-1, 1, (3,))), 10**6
    algorithm = trainer.SAC(Setup(EnvSpec.of(*spaces)))
    obs, action, no, yes = (
        {"observation": np.ones((1, 11))},
        np.ones((1, 3)),
        np.zeros(1, bool),
        np.ones(1, bool),
    )
    before = psutil.Process().memory_info().rss
    ring = algorithm.make_experience()
    for step in range(1, size + 1):
        ends = step % 200 == 0
        ring.add(
            action, Step(obs, action[0, :1], yes if ends else no, no, obs, [0] if ends else [])
        )
    used, raw = psutil.Process().memory_info().rss - before, size * (11 * 8 + 3 * 4 + 4 + 2)
    peer = ReplayBuffer(size, *spaces, device="cpu")
    for array in (
        peer.observations,
        peer.next_observations,
        peer.actions,
        peer.rewards,
        peer.dones,
    ):
        array.fill(1)
    peer.full = True
    samplers = (lambda: algorithm.replay.sample(ring, 256), lambda: peer.sample(256))
    ours, theirs = (min(timeit.repeat(sample, number=1000, repeat=5)) * 1000 for sample in samplers)
    print(
        f"replay: {used / 1e6:.0f} MB for {raw / 1e6:.0f} MB of data; "
        f"256 rows in {ours:.0f} us, SB3 {theirs:.0f} us"
    )


def frames() -> None:
    import trainer
    from trainer.algorithms.core.algorithm import Setup
    from trainer.envs.factory import EnvFactory

    pong, rng = (
        EnvFactory.resolve("PongNoFrameskip-v4", wrappers=[trainer.Atari]),
        np.random.default_rng(0),
    )
    with trainer.NativeVecEnv(pong, 8) as envs:
        obs = envs.reset(0)
        algorithm = trainer.DQN(Setup(envs.spec, 8), buffer_size=100_000)
        before = psutil.Process().memory_info().rss
        ring = algorithm.make_experience()
        ring.begin(obs)
        for action in rng.integers(6, size=(12_500, 8)):
            ring.add(action, envs.step(action))
        used = psutil.Process().memory_info().rss - before
    print(f"replay of 100,000 steps of Pong: {used / 1e6:.0f} MB")


def checkpoints() -> None:
    """A million steps into replay with few updates and a save every epoch: a hard case."""
    bindings = [
        "total_steps = 1e6",
        "n_envs = 16",
        "steps_per_epoch = 50000",
        "checkpoint_every = 1",
        "eval_every = 0",
    ]
    with tempfile.TemporaryDirectory() as folder:
        others = "SAC.gradient_steps = 1", "SAC.train_freq = 32"
        _train(
            folder, "sac_hopper.gin", *(f"train_rl.{b}" for b in bindings), *others
        ).communicate()
        rows = _rows(folder)[1:]
    saves, total = (
        [row["timing/checkpoint_time"] for row in rows],
        sum(row["timing/epoch_time"] for row in rows),
    )
    print(
        f"checkpoints: {sum(saves) / total:.1%} of the run; "
        f"the first {saves[0]:.3f} s, the last {saves[-1]:.3f} s"
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (startup, memory, waiting, overlap, replay, frames, checkpoints)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="default: all")
    if chosen := parser.parse_args().part:
        parts[chosen]()
    else:
        for name in parts:  # each in its own process, or one's freed memory hides the next's use
            subprocess.run([sys.executable, "-m", "benchmarks.overheads", name], check=True)
