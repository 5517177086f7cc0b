"""Train shipped configs on several seeds, and tabulate their returns beside published ones.

The same command resumes. Delete the folder after a change to the code or to a config.
"""

import argparse
import concurrent.futures
import csv
import sys
from pathlib import Path

from benchmarks.processes import ENTRY, Failed, output_of
from benchmarks.published import CUT_SHORT, PUBLISHED
from benchmarks.results import table
from trainer.system.machine import usable_cores

_ONE_CORE = ["--jobs=1", "--num_threads=1", "--vec_env_class=DummyVecEnv"]
_LAST_POLICY = ["train_rl.eval_every = 1000000", "train_rl.eval_episodes = 100"]
_HEADER = ["config", "steps", "seconds", "return", "95% interval", "published", "at steps", "by"]


def train(name: str, options: argparse.Namespace) -> dict[str, str]:
    """The config's row of `report`."""
    folder = options.output_dir / name
    length = [f"train_rl.total_steps = {CUT_SHORT[name]}"] if name in CUT_SHORT else []
    bindings = [f"--config={text}" for text in (*_LAST_POLICY, *length, *options.config)]
    run = [f"--config_file={name}.gin", f"--seeds={options.seeds}", f"--output_dir={folder}"]
    output_of([*ENTRY, "sweep", *run, *_ONE_CORE, *bindings])
    output_of([*ENTRY, "report", str(folder), f"--to={folder / 'table.csv'}"])
    with (folder / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        found, *others = csv.DictReader(file)
    if others:
        raise Failed(f"{folder} also holds runs with other settings. Delete it, or choose another.")
    return found


def line(name: str, found: dict[str, str]) -> list[str]:
    interval = " to ".join(_number(float(found[end])) for end in ("low", "high") if found[end])
    cost = [f"{float(found[key]):,.0f}" for key in ("steps", "seconds")]
    ours = [f"`{name}`", *cost, _number(float(found["iqm"])), interval or "–"]
    if not (score := PUBLISHED.get(name)):
        return [*ours, "–", "–", "–"]
    theirs = _number(score.mean) + f" ± {_number(score.spread)}" * bool(score.spread)
    is_below = name not in CUT_SHORT and float(found["iqm"]) < score.mean - score.spread
    return [*ours, theirs + " (ours is below)" * is_below, f"{score.steps:,}", score.source]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    add = parser.add_argument
    add("configs", nargs="*", help="names such as ppo_cartpole (default: the whole table)")
    add("--output_dir", type=Path, default=Path("runs/scores"), help="a sweep for each config")
    add("--seeds", default="0,1,2")
    add("--config", action="append", default=[], help="a gin binding for every run")
    add("--jobs", type=int, default=usable_cores(), help="configs at once (default: one a core)")
    options = parser.parse_args(arguments)

    names, lines = list(dict.fromkeys(options.configs or PUBLISHED)), {}
    pool = concurrent.futures.ThreadPoolExecutor(options.jobs)
    try:
        futures = {pool.submit(train, name, options): name for name in names}
        for future in concurrent.futures.as_completed(futures):
            name = futures[future]
            try:
                lines[name] = line(name, future.result())
                print(" | ".join(lines[name]), file=sys.stderr, flush=True)
            except Failed as error:
                print(f"{name}: {error}", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(table(_HEADER, [lines[name] for name in names if name in lines]))
    if len(lines) < len(names):
        sys.exit(1)


if __name__ == "__main__":
    main()
