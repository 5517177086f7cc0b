"""Make the datasets that the offline scores are measured on, and time loading."""

import argparse
import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

Controller = Callable[[np.ndarray], Any]
_COLUMNS = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pump the pendulum's energy to that of standing upright, and hold it there."""
    cos, sin, speed = obs
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = -10 * math.atan2(sin, cos) - 2 * speed if cos > 0.85 else -energy * speed
    return np.clip([torque], -2, 2).astype(np.float32)


def balance(obs: np.ndarray) -> int:
    return int(obs @ [0.1, 0.3, 3, 1] > 0)


def lean(obs: np.ndarray) -> int:
    """Looks only at the pole's angle, so it always overshoots."""
    return int(obs[2] > 0)


def play(name: str, controller: Controller, chance: float, steps: int, seed: int) -> list[Any]:
    """Whole episodes, of at least `steps` rows. `chance` is the share of random actions."""
    env, rng, rows = gym.make(name), np.random.default_rng(seed), []
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    while True:
        action = env.action_space.sample() if rng.random() < chance else controller(obs)
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated, after))
        if (terminated or truncated) and len(rows) >= steps:
            return rows
        obs = env.reset()[0] if terminated or truncated else after


def pendulum(steps: int = 50_000) -> dict[str, np.ndarray]:
    """Half of the actions are random."""
    return _arrays(play("Pendulum-v1", swing_up, 0.5, steps, 0))


def cartpole(steps: int = 50_000) -> dict[str, np.ndarray]:
    """Nine steps in ten come from a bad policy. Both take a tenth of their actions at random."""
    bad = play("CartPole-v1", lean, 0.1, steps * 9 // 10, 0)
    return _arrays(bad + play("CartPole-v1", balance, 0.1, steps // 10, 1))


def _arrays(rows: list[Any]) -> dict[str, np.ndarray]:
    return dict(zip(_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def make_data(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for make in (pendulum, cartpole):
        arrays: Any = make()
        np.savez(path := folder / f"{make.__name__}.npz", **arrays)
        episodes = (arrays["terminals"] | arrays["timeouts"]).sum()
        print(f"{path}: {episodes} episodes, worth {arrays['rewards'].sum() / episodes:.0f} each")


def time_loading() -> None:
    """From opening the file to a filled ring, for rows of HalfCheetah's size."""
    print("| format | CPU seconds for 100,000 rows | for 1,000,000 | ratio |")
    print("| --- | --- | --- | --- |")
    for kind in ("npz", "compressed npz", "hdf5", "compressed hdf5", "Minari"):
        small, large = (_seconds_to_load(kind, rows) for rows in (100_000, 1_000_000))
        print(f"| {kind} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


def _seconds_to_load(kind: str, rows: int) -> float:
    from trainer.envs.spec import EnvSpec
    from trainer.experience.datasets.formats import open_dataset
    from trainer.experience.datasets.loading import load
    from trainer.experience.ring import Experience

    spec, seconds = EnvSpec.of(gym.spaces.Box(-9, 9, (17,)), gym.spaces.Box(-1, 1, (6,))), []
    with tempfile.TemporaryDirectory() as folder:
        path = _write(kind, Path(folder), spec, rows)
        for _ in range(3):
            started = time.process_time()
            with contextlib.ExitStack() as files:
                ring = Experience(spec.observation_layout(), spec.action_layout(), 1, rows)
                load(open_dataset(path, files), spec, ring, lambda action: action)
            seconds.append(time.process_time() - started)
    return statistics.median(seconds)


def _write(kind: str, folder: Path, spec: Any, rows: int, length: int = 1000) -> Path:
    import h5py

    from trainer.experience.datasets.episodes import RecordedEpisode
    from trainer.experience.datasets.minari_writer import MinariWriter

    rng, episodes = np.random.default_rng(0), rows // length
    seen, actions = (
        rng.random((episodes, length + n, k), np.float32) for n, k in ((1, 17), (0, 6))
    )
    rewards = rng.random((episodes, length))
    if kind == "Minari":
        with contextlib.closing(MinariWriter(folder, spec, {})) as writer:
            writer.open()
            for obs, action, reward in zip(seen, actions, rewards, strict=True):
                writer.add(RecordedEpisode(0, {"observation": obs}, action, reward, False))
            writer.seal()
            writer.publish()
        return folder
    last = np.broadcast_to(np.arange(length) == length - 1, rewards.shape)
    never = np.zeros_like(last)
    columns: list[np.ndarray] = [seen[:, :-1], actions, rewards, never, last, seen[:, 1:]]
    arrays: Any = {k: x.reshape(rows, -1) for k, x in zip(_COLUMNS, columns, strict=True)}
    if "hdf5" in kind:
        with h5py.File(folder / "data.hdf5", "w") as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, compression=None if kind == "hdf5" else 1)
        return folder / "data.hdf5"
    (np.savez if kind == "npz" else np.savez_compressed)(folder / "data.npz", **arrays)
    return folder / "data.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["data", "loading"])
    parser.add_argument("--to", type=Path, default=Path("runs/data"), help="the data's folder")
    arguments = parser.parse_args()
    make_data(arguments.to) if arguments.what == "data" else time_loading()


if __name__ == "__main__":
    main()
