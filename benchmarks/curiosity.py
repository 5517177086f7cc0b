"""Curiosity in the mazes: `learn` trains each agent and draws the results, and `time` gives the
cost of each bonus.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import gin
import gymnasium as gym
import numpy as np

import trainer
from benchmarks import curiosity_pictures as pictures
from trainer.config.applied_config import AppliedConfig
from trainer.config.statements import Statements
from trainer.envs.maze import Maze

AGENTS = {
    "plain PPO": "ppo_maze",
    "episodic curiosity": "ppo_curiosity_maze",
    "ICM": "ppo_icm_maze",
    "RND": "ppo_rnd_maze",
}
TASKS = {False: "trainer/Maze-v0", True: "trainer/NoisyTVMaze-v0"}  # by whether it has a TV
NINE, SIX, GENERATED, DEAD_ENDS = "nine rooms", "six rooms", "generated", "generated, dead ends"
_SOLVED = 0.95  # of an epoch's training episodes; the run then stops
_TIMED_EPOCHS = 6


class CountingMaze(Maze):
    """A subclass, because a wrapper would cost more than the step itself."""

    @functools.cached_property
    def visits(self) -> list[list[int]]:
        return np.zeros(self.layout.shape, int).tolist()

    def _observe(self) -> np.ndarray:
        self.visits[self.cell[0]][self.cell[1]] += 1
        return super()._observe()


def _maze(kind: str, seed: int) -> dict[str, Any]:
    """A generated maze has the run's seed."""
    if kind == SIX:
        statements = Statements()
        statements.add_file("ppo_icm_six_rooms.gin")
        return {b.parameter: b.value for b in statements.bindings if b.selector == "Maze"}
    return {} if kind == NINE else {"layout_seed": seed, "dead_ends": kind == DEAD_ENDS}


def _counting(env_id: str) -> str:
    spec = gym.spec(env_id)
    spec = dataclasses.replace(spec, id=f"counting/{spec.name}-v0")
    spec.entry_point = f"{__name__}:CountingMaze"
    gym.registry[spec.id] = spec
    return spec.id


def train(agent: str, bindings: list[str], **settings: Any) -> dict[str, float]:
    gin.clear_config()
    statements = Statements()
    statements.add_file(f"{AGENTS[agent]}.gin")
    for binding in bindings:
        statements.add_text(binding, "--config")
    AppliedConfig(statements)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return trainer.train_rl(folder, **settings).metrics


def measure(kind: str, tv: bool, agent: str, seed: int, bindings: list[str]) -> dict[str, Any]:
    """One run's curve, its visits in training, and its final policy's success in 100 episodes."""
    maze = _maze(kind, seed)
    found: dict[str, Any] = {"maze": maze, "curve": []}

    def note(run: Any) -> None:
        found["curve"].append([run.env_steps, run.metrics.get("train/info/is_success", 0.0)])
        found["visits"] = np.sum(run.envs.call("visits"), 0).tolist()
        if found["curve"][-1][1] >= _SOLVED:
            run.stop()

    settings: dict[str, Any] = {
        "env_name": _counting(TASKS[tv]),
        "env_kwargs": maze,
    }
    settings |= {"callbacks": [note], "eval_every": 1_000_000}
    last = train(agent, bindings, seed=seed, vec_env_class="DummyVecEnv", num_threads=1, **settings)
    return found | {"success": last["eval/info/is_success"]}


def learn(arguments: argparse.Namespace) -> None:
    plain, episodic, icm, rnd = AGENTS
    plan = {(NINE, tv, agent): arguments.seeds for tv in TASKS for agent in AGENTS}
    plan |= {(NINE, True, agent): arguments.seeds[:1] for agent in (plain, icm, rnd)}
    plan |= {(GENERATED, False, agent): arguments.mazes for agent in (plain, episodic)}
    plan |= {(GENERATED, True, episodic): arguments.mazes}
    plan |= {(DEAD_ENDS, False, episodic): arguments.mazes}
    plan |= {(k, False, agent): arguments.icm_seeds for k in (NINE, SIX) for agent in (plain, icm)}
    arguments.keep.mkdir(parents=True, exist_ok=True)
    print("| maze | TV | agent | success of each run | million steps to 80% |")
    print("| --- | --- | --- | --- | --- |")
    rows: pictures.Rows = {}
    for (kind, tv, agent), seeds in plan.items():
        for seed in seeds:
            name = re.sub(r"[^\w.]+", "-", str([kind, tv, agent, seed, *arguments.config]))
            path = arguments.keep / f"{name.strip('-')}.json"
            if not path.exists():
                path.write_text(json.dumps(measure(kind, tv, agent, seed, arguments.config)))
            rows.setdefault((kind, tv, agent), []).append(json.loads(path.read_text()))
        if runs := rows.get((kind, tv, agent)):
            success = ", ".join(f"{run['success']:.0%}" for run in runs)
            cells = (
                kind,
                "yes" if tv else "no",
                agent,
                success,
                ", ".join(map(_steps_to_solve, runs)),
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    pictures.draw(rows, arguments.pictures)


def _steps_to_solve(run: dict[str, Any]) -> str:
    return next((f"{steps / 1e6:.2f}" for steps, success in run["curve"] if success >= 0.8), "–")


def time_steps(arguments: argparse.Namespace) -> None:
    """Each agent in turn, several times. The first epoch, which builds the graphs, is left out."""
    costs: dict[str, list[np.ndarray]] = {agent: [] for agent in AGENTS}
    for seed in arguments.seeds:
        for agent in AGENTS:
            marks: list[tuple[float, float, int]] = []

            def note(run: Any, marks: Any = marks) -> None:
                marks.append((time.perf_counter(), time.process_time(), run.env_steps))

            settings = {"n_epochs": _TIMED_EPOCHS + 1, "eval_every": 0, "callbacks": [note]}
            train(agent, arguments.config, seed=seed, **settings)
            *seconds, steps = np.subtract(marks[-1], marks[0])
            costs[agent].append(1e6 * np.array(seconds) / steps)
    print("| agent | µs a step | × plain | CPU µs a step, in the trainer's process | × plain |")
    print("| --- | --- | --- | --- | --- |")
    medians = {agent: np.median(runs, 0) for agent, runs in costs.items()}
    for agent, cost in medians.items():
        pairs = zip(cost, medians["plain PPO"], strict=True)
        print(
            f"| {agent} | " + " | ".join(f"{x:.1f} | {x / plain:.2f}" for x, plain in pairs) + " |"
        )


def _numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learn", "time"])
    parser.add_argument("--seeds", type=_numbers, default="0,1,2")
    parser.add_argument(
        "--icm-seeds",
        type=_numbers,
        default="0,1,2,3,4,5,6,7,8,9",
        help="for ICM and plain PPO without the TV, which few seeds cannot tell apart",
    )
    parser.add_argument("--mazes", type=_numbers, default="1,2,3,4,5", help="layout seeds")
    parser.add_argument("--config", action="append", default=[], help="a gin binding for every run")
    parser.add_argument(
        "--keep", type=Path, default="runs/curiosity", help="results found here are not run again"
    )
    parser.add_argument("--pictures", type=Path, default="docs", help="the folder to draw into")
    arguments = parser.parse_args()
    for name in dir(trainer):  # so that gin knows them
        getattr(trainer, name)
    (learn if arguments.what == "learn" else time_steps)(arguments)


if __name__ == "__main__":
    main()
