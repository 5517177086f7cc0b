"""Functions that come from numba's cache, in a process that never set up numba's compiler."""

import json
import os
import subprocess
import sys

from support.runs import ROOT, metrics

SCRIPT = """
import functools, gc, json, sys
import numpy as np
import trainer
from support.runs import small, train

curiosity = functools.partial(
    trainer.EpisodicCuriosity, warmup_steps=32, train_every=32, k=1, gap=2, batch_size=8
)
runs = {
    "ppo": {"curiosity": curiosity, "normalize_observations": True, "normalize_rewards": True},
    "prioritized": {"algorithm": small("DQN", sampler=trainer.Prioritized, return_steps=3)},
    "slices": {"algorithm": small("DQN", sampler=functools.partial(trainer.Slices, 2))},
}
for name, settings in runs.items():
    native = {"env_name": "Acrobot-v1", "vec_env_class": "NativeVecEnv", "eval_every": 0}
    train(f"{sys.argv[1]}/{name}", **native, **settings)

ours = [x for x in gc.get_objects() if type(x).__name__ == "CPUDispatcher"]
ours = [x for x in ours if x.__module__.startswith("trainer.")]
found = {
    "set up": "numba.cpython.heapq" in sys.modules,
    "unused": [x.__name__ for x in ours if not x.signatures],
    "compiled": sum(len(x.stats.cache_misses) for x in ours),
}
from trainer.experience.returns import add_to_moments
add_to_moments(moments := np.zeros((3, 1)), np.array([[1], [5]], sys.argv[2]))  # a new type
print(json.dumps(found | {"moments": moments.ravel().tolist()}))
"""


def test_cached_functions_give_the_same_runs_without_the_compiler(tmp_path):
    def run(name, new_type):
        paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path / name, new_type],
            env=os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    cold, warm = run("cold", "int8"), run("warm", "int16")
    assert cold["set up"] and cold["compiled"] >= 10
    assert cold["unused"] == [], "the script must reach every compiled function"
    assert not warm["set up"] and warm["compiled"] == 0
    assert cold["moments"] == warm["moments"] == [2, 3, 4]
    for name in ("ppo", "prioritized", "slices"):
        assert metrics(tmp_path / "warm" / name) == metrics(tmp_path / "cold" / name)
