"""Time one workload on one trainer, in a process of its own: steady environment steps a second."""

import functools
import json
import sys
import tempfile
import time
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload

_WARM_UP_SECONDS = 1.5


class Stopwatch:
    """Read after each chunk. It starts at the first reading past the warm-up."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._first_reading: float | None = None
        self._start: tuple[float, int] | None = None
        self.rate = 0.0

    def is_done(self, steps: int) -> bool:
        now = time.perf_counter()
        self._first_reading = self._first_reading or now
        if self._start is None:
            self._start = (now, steps) if now - self._first_reading >= _WARM_UP_SECONDS else None
            return False
        self.rate = (steps - self._start[1]) / (now - self._start[0])
        return now - self._start[0] >= self._seconds


def ours(workload: Workload, backend: str, watch: Stopwatch) -> None:
    import trainer

    algorithm = getattr(trainer, workload.algorithm)
    with tempfile.TemporaryDirectory() as folder:
        trainer.train_rl(
            folder,
            env_name=workload.env,
            wrappers=[trainer.Atari] if workload.is_atari else [],
            vec_env_class=backend,
            algorithm=functools.partial(
                algorithm, hidden_sizes=workload.hidden_sizes, **workload.settings
            ),
            n_envs=workload.n_envs,
            steps_per_epoch=workload.chunk,
            total_steps=10**9 if workload.algorithm == "PPO" else 10**5,
            eval_every=0,
            device="cpu",
            callbacks=[lambda run: watch.is_done(run.env_steps) and run.stop()],
        )


def sb3(workload: Workload, backend: str, watch: Stopwatch) -> None:
    """`backend` is its vector class, with '/1' appended for one torch thread."""
    import stable_baselines3
    import torch
    from stable_baselines3.common import env_util, vec_env

    name, _, threads = backend.partition("/")
    options: dict[str, Any] = {"n_envs": workload.n_envs, "vec_env_cls": getattr(vec_env, name)}
    if name == "SubprocVecEnv" and sys.platform == "linux":
        options["vec_env_kwargs"] = {"start_method": "fork"}  # or each worker imports torch
    if workload.is_atari:
        envs: Any = vec_env.VecFrameStack(
            env_util.make_atari_env(f"ale_py:{workload.env}", **options), 4
        )
    else:
        envs = env_util.make_vec_env(workload.env, **options)
    if threads:
        torch.set_num_threads(int(threads))
    model = getattr(stable_baselines3, workload.algorithm)(
        "CnnPolicy" if workload.is_atari else "MlpPolicy",
        envs,
        policy_kwargs={"net_arch": list(workload.hidden_sizes)},
        device="cpu",
        **workload.settings,
    )
    while not watch.is_done(model.learn(workload.chunk, reset_num_timesteps=False).num_timesteps):
        pass
    envs.close()


if __name__ == "__main__":
    contender, workload_name, backend_name, seconds = sys.argv[1:]
    stopwatch = Stopwatch(float(seconds))
    {"ours": ours, "sb3": sb3}[contender](WORKLOADS[workload_name], backend_name, stopwatch)
    print(json.dumps(stopwatch.rate))
