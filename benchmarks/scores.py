"""Train configs on several seeds, and score each final policy over 100 fresh episodes."""

import argparse
import concurrent.futures
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_ENTRY = [sys.executable, str(Path(__file__).parents[1] / "rl_trainer.py")]


def score(config: str, seed: int, bindings: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            f"--config_file={config}.gin",
            f"--seed={seed}",
            *(f"--config={b}" for b in bindings),
        ]
        started = time.perf_counter()
        _run(*flags, f"--output_dir={folder}")
        seconds = time.perf_counter() - started
        result = json.loads(_run("evaluate", f"--output_dir={folder}", "--episodes=100"))
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    found = {"return": result["mean_return"], "success": result["info"].get("is_success")}
    return {
        "config": config,
        "seed": seed,
        "steps": last["env_steps"] or last["gradient_steps"],
        "seconds": seconds,
    } | found


def _run(*arguments: str) -> str:
    done = subprocess.run([*_ENTRY, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="names such as ppo_cartpole")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--config", action="append", default=[], help="a gin binding for every run")
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at once; above 1, times are longer"
    )
    parser.add_argument("--to", type=Path, help="a file to which each run adds a line of JSON")
    arguments = parser.parse_args()

    print("| config | steps | median return | each seed | median seconds |")
    print("| --- | --- | --- | --- | --- |")
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = [int(seed) for seed in arguments.seeds.split(",")]
        futures = {
            c: [pool.submit(score, c, s, arguments.config) for s in seeds]
            for c in arguments.configs
        }
        for config, pending in futures.items():
            runs = [future.result() for future in pending]
            if arguments.to:
                with arguments.to.open("a") as file:
                    file.writelines(json.dumps(run) + "\n" for run in runs)
            each = ", ".join(map(_describe, runs))
            middle, seconds = (
                statistics.median(run[key] for run in runs) for key in ("return", "seconds")
            )
            print(
                f"| {config} | {runs[0]['steps']:,} | {middle:.5g} | {each} | {seconds:.0f} |",
                flush=True,
            )


def _describe(run: dict[str, Any]) -> str:
    return f"{run['return']:.4g}" + (
        "" if run["success"] is None else f" ({run['success']:.0%} success)"
    )


if __name__ == "__main__":
    main()
