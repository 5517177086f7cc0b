"""Train the configs with several agents, and score each against its fixed opponents.

Runs are kept in a folder, so the same command goes on after an interruption.
"""

import argparse
import functools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pettingzoo.utils import BaseWrapper

import trainer
from benchmarks.processes import ENTRY, output_of

EPISODES = 1000
_OPPONENTS = "examples.board_opponents"


class RandomOpening(BaseWrapper):
    """A turn-based game whose first move on each side is made at random."""

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.env.reset(seed=seed, options=options)
        rng = np.random.default_rng(seed)
        for _ in self.possible_agents:
            observation: Any = self.env.last()[0]
            self.env.step(rng.choice(np.flatnonzero(observation["action_mask"])))


class Trial(NamedTuple):
    """An evaluation: its name, and the settings that it changes."""

    name: str
    settings: dict[str, Any]


def _against(opponent: str, seats: list[str], **more: Any) -> list[Trial]:
    source = opponent if opponent == "random" else f"{_OPPONENTS}:{opponent}"
    return [
        Trial(f"{opponent} as {seat}", {"eval_fixed_agents": {seat: source}} | more)
        for seat in seats
    ]


_in_tictactoe = functools.partial(_against, seats=["player_2", "player_1"])
_in_connect_four = functools.partial(
    _against, seats=["player_1", "player_0"], eval_wrappers=[RandomOpening]
)
TRIALS = {
    "mappo_simple_spread": [Trial("together", {})],
    "vdn_simple_spread": [Trial("together", {})],
    "ppo_simple_tag": [
        Trial("hunters against random prey", {}),
        Trial("hunters against the prey", {"eval_fixed_agents": {}}),
        Trial("prey against random hunters", {"eval_fixed_agents": {"adversary_*": "random"}}),
    ],
    "ppo_tictactoe": _in_tictactoe("random") + _in_tictactoe("perfect_tictactoe"),
    "ppo_connect_four": [
        trial
        for opponent in ("random", "two_moves_ahead", "four_moves_ahead")
        for trial in _in_connect_four(opponent)
    ],
}


def _measure(name: str, seed: int, folder: Path, flags: list[str]) -> dict[str, Any]:
    output_of(
        [*ENTRY, f"--config_file={name}.gin", f"--seed={seed}", f"--output_dir={folder}", *flags]
    )
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = sum(row["timing/epoch_time"] + row["timing/eval_time"] for row in rows)
    result = {
        "config": name,
        "seed": seed,
        "steps": rows[-1]["env_steps"],
        "seconds": round(seconds),
    }
    for trial in TRIALS[name]:
        score = trainer.evaluate(folder, EPISODES, vec_env_class="DummyVecEnv", **trial.settings)
        result[trial.name] = {team: round(x, 2) for team, x in score["teams"].items()}
        if "player" in score["teams"]:
            won = statistics.mean(x > 0 for x in score["returns"])
            lost = statistics.mean(x < 0 for x in score["returns"])
            result[trial.name] = {"won": won, "lost": lost}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.games", description=__doc__)
    parser.add_argument("configs", nargs="*", help=f"default: {' '.join(TRIALS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3), help="default: 0 to 2")
    parser.add_argument("--folder", type=Path, default=Path("runs/games"))
    parser.add_argument("--one-core", action="store_true", help="train with no workers or threads")
    options = parser.parse_args()
    if unknown := set(options.configs) - set(TRIALS):
        parser.error(f"no config {', '.join(unknown)}; the choices are {', '.join(TRIALS)}")

    flags = ["--vec_env_class=DummyVecEnv", "--num_threads=1"] if options.one_core else []
    for name in options.configs or TRIALS:
        for seed in options.seeds:
            stored = options.folder / f"{name}-{seed}.json"
            if not stored.exists():
                result = _measure(name, seed, stored.with_suffix(""), flags)
                stored.write_text(json.dumps(result))
            print(stored.read_text(), flush=True)


if __name__ == "__main__":
    main()
