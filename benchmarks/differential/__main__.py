"""Compare many generated algorithms with eager torch. The status is 1 if any differs."""

import argparse
import dataclasses
import gc
import json
import sys
from pathlib import Path
from typing import Any

import torch
from absl import logging

from benchmarks.differential.comparing import compare
from benchmarks.differential.programs import CALLS, generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--to", type=Path, help="add a line for each program, and skip those there")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, and run it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.show is not None:
        print((program := generate(options.show)).source)
        print(compare(program, options.show))
        return

    logging.set_verbosity(logging.ERROR)
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much of torch,
    gc.freeze()  # which the collector need not go through again and again.
    lines = options.to.read_text().splitlines() if options.to and options.to.exists() else []
    done: dict[int, Any] = {row["seed"]: row for row in map(json.loads, lines)}
    seeds = range(options.first, options.first + options.programs)
    for seed in (seed for seed in seeds if seed not in done):
        program = generate(seed)
        outcome = compare(program, seed)
        done[seed] = {"seed": seed, "must_compile": program.compiles} | dataclasses.asdict(outcome)
        if outcome.difference or (outcome.fallback and program.compiles):
            print(f"{seed}: {outcome.difference or outcome.fallback}", flush=True)
        if options.to:
            with options.to.open("a") as file:
                print(json.dumps(done[seed]), file=file)

    rows = [done[seed] for seed in seeds]
    differing = sum(bool(row["difference"]) for row in rows)
    fallen = [row for row in rows if row["fallback"]]
    print(f"{len(rows):,} programs of {CALLS} calls; {differing} differ from eager torch.")
    print(f"{sum(row['replays'] for row in rows):,} calls were replayed with no check.")
    print(
        f"{len(fallen):,} fell back with a warning, {sum(row['must_compile'] for row in fallen)} "
        "of them with nothing in them that should make them."
    )
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    main()
