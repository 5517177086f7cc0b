"""The speed of training on simple_spread, as a share of that at which all cores step it bare."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import statistics
import tempfile
import time

import gin
import numpy as np
from mpe2 import simple_spread_v4

import trainer
from benchmarks.processes import ROOT
from trainer.system.machine import usable_cores

CONFIGS = ("mappo_simple_spread", "vdn_simple_spread")
_STEPS = 2400  # in a turn
_own_env = functools.cache(simple_spread_v4.parallel_env)  # Making it is not timed.


def step_bare(steps: int) -> None:
    """Step this process's environment with actions that are drawn beforehand."""
    env = _own_env()
    env.reset(seed=0)
    for actions in np.random.default_rng(0).integers(5, size=(steps, 3)).tolist():
        env.step(dict(zip(env.agents, actions, strict=True)))
        if not env.agents:
            env.reset()


def _bare_rate(pool: concurrent.futures.Executor, cores: int) -> float:
    started = time.perf_counter()
    list(pool.map(step_bare, [_STEPS // cores] * cores))
    return _STEPS / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.games_rate", description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help="of each side (default: 15)")
    turns, cores = parser.parse_args().turns, usable_cores()
    for name in dir(trainer):  # which registers them with gin
        getattr(trainer, name)
    os.chdir(ROOT / "configs")  # where gin finds what they include
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(cores, context) as pool:
        _bare_rate(pool, cores)  # The first turn is not timed.
        for config in CONFIGS:
            gin.clear_config()
            gin.parse_config_file(str(ROOT / "configs" / f"{config}.gin"))
            with (
                tempfile.TemporaryDirectory() as folder,
                trainer.Run(folder, steps_per_epoch=_STEPS, eval_every=0) as run,
            ):
                for _ in range(3):  # in which it compiles
                    run.train_epoch()
                rates = [
                    (run.train_epoch()["timing/fps"], _bare_rate(pool, cores)) for _ in range(turns)
                ]
            training, bare = map(statistics.median, zip(*rates, strict=True))
            share = statistics.median(own / other for own, other in rates)
            print(f"{config}: {training:,.0f} steps a second, bare {bare:,.0f}: {share:.0%}")


if __name__ == "__main__":
    main()
