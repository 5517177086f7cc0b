"""The size of a 64×64 policy as a C header, and the time that it takes for an action."""

import argparse
import tempfile
from pathlib import Path

import trainer
from benchmarks.processes import output_of
from trainer.deploy.c_export import c_compiler

_CALLS = 200_000
_UNIT = """#include "policy.h"
void act(const float *observation, float *action) { policy_act(observation, action); }
"""
_MAIN = """#include <stdio.h>
#include <time.h>
void act(const float *observation, float *action);
int main(void) {
    float observation[4] = {0.1f, -0.2f, 0.05f, 0.3f}, action[1];
    clock_t started = clock();
    for (long call = 0; call < CALLS; call++) {
        observation[call % 4] = (float)(call % 97) / 97;
        act(observation, action);
    }
    printf("%f", 1e6 * (double)(clock() - started) / CLOCKS_PER_SEC / CALLS);
    return 0;
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.c_export", description=__doc__)
    parser.parse_args()
    if (compiler := c_compiler()) is None:
        parser.error("there is no C compiler")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trainer.train_rl(
            folder / "run", env_name="CartPole-v1", n_envs=1, total_steps=2048, eval_every=0
        )
        header = trainer.export(folder / "run", folder / "policy.h")
        (folder / "unit.c").write_text(_UNIT)
        (folder / "main.c").write_text(_MAIN)
        for command in ("-O2 -c unit.c", f"-O2 -DCALLS={_CALLS} main.c unit.o -o main.exe -lm"):
            output_of([*compiler, *command.split()], cwd=folder)
        microseconds = min(float(output_of([str(folder / "main.exe")])) for _ in range(3))
        print(f"header: {header.stat().st_size:,} bytes")
        print(f"object file: {(folder / 'unit.o').stat().st_size:,} bytes")
        print(f"an action: {microseconds:.1f} microseconds")


if __name__ == "__main__":
    main()
