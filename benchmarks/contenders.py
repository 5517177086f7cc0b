"""Train one workload on one trainer, pausing between timed turns. Peers' interpreters run this."""

import contextlib
import functools
import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import processes
from benchmarks.workloads import WORKLOADS, Workload

_ENDLESS = 10**9
_MOST_PROCESSES = 64  # SB3 takes one for each environment. With 256, it ran at a third of its best.
_ENVIRONMENTS = ("numpy", "gymnasium", "mujoco", "ale-py")
_PACKAGES = {
    "ours": ("torch", "llvmlite", "numba"),
    "sb3": ("torch", "stable_baselines3"),
    "sbx": ("jax", "sbx-rl"),
    "rltools": ("mkl", "rltools"),
    "rejax": ("jax", "rejax", "gymnax"),
}


class Finished(Exception):
    """Raised out of the training loop when no turn is left."""


class Stopwatch:
    """Read after each chunk of training. It reports the warm-up's end, and then each turn's rate.

    `turns` gives each turn's seconds, and may block: the wait is not timed.
    """

    def __init__(
        self,
        turns: Iterator[float],
        report: Callable[[dict[str, float]], None],
        idle_steps: int = 0,
        warm_up: float = 1.0,
    ) -> None:
        self._turns, self._report, self._idle_steps = turns, report, idle_steps
        self._seconds = warm_up  # timed from the first chunk that learned, which also compiles
        self._start: tuple[float, int] | None = None
        self._first: dict[str, float] = {}

    def read(self, steps: int) -> None:
        if steps <= self._idle_steps:
            return
        if self._start is None:
            self._first = {"first_time": time.time(), "first_steps": steps - self._idle_steps}
        elif (elapsed := time.perf_counter() - self._start[0]) >= self._seconds:
            self._report(self._first | {"rate": (steps - self._start[1]) / elapsed})
            if not (seconds := next(self._turns, None)):
                raise Finished
            self._seconds = seconds
        else:
            return
        self._start = time.perf_counter(), steps


def obstacle(peer: str, workload: Workload) -> str | None:
    """Why a peer cannot run a workload with the same networks, batches and updates."""
    if peer == "sbx" and workload.is_atari:
        return "its actor and critic cannot share the convolutions"
    if peer == "rltools" and workload.env not in ("Pendulum-v1", "Hopper-v5"):
        return "its Python interface takes only continuous actions"
    return None


def variants(peer: str, workload: Workload, cores: int) -> list[str]:
    """A peer is credited with the best of these: a vector backend, and after '/' its threads."""
    threads = sorted({1, cores})
    if peer == "rltools":
        return [f"MKL/{count}" for count in threads]
    if peer == "rejax":
        return [f"XLA/{count}" for count in threads]
    # A process for a single environment overlaps nothing, and only adds the pipe.
    backends = ["DummyVecEnv"]
    if 1 < workload.n_envs <= _MOST_PROCESSES:
        backends.append("SubprocVecEnv")
    return backends if peer == "sbx" else [f"{b}/{count}" for b in backends for count in threads]


def train(
    workload: Workload, backend: str, algorithm: Any = None, device: str = "cpu", **settings: Any
) -> None:
    """Ours, until something raises `Finished`."""
    import trainer

    algorithm = algorithm or getattr(trainer, workload.algorithm)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Finished):
        trainer.train_rl(
            folder,
            env_name=workload.env if workload.is_registered else None,
            env_class=None if workload.is_registered else workload.env,
            wrappers=[trainer.Atari] if workload.is_atari else [],
            vec_env_class=backend,
            algorithm=functools.partial(
                algorithm, hidden_sizes=workload.hidden_sizes, **workload.settings
            ),
            n_envs=workload.n_envs,
            steps_per_epoch=workload.steps_per_epoch(backend),
            total_steps=_ENDLESS,
            eval_every=0,
            checkpoint_every=_ENDLESS,
            device=device,
            **settings,
        )


def ours(name: str, variant: str, watch: Stopwatch) -> None:
    train(WORKLOADS[name], variant, callbacks=[lambda run: watch.read(run.env_steps)])


def sb3(name: str, variant: str, watch: Stopwatch) -> None:
    train_sb3(WORKLOADS[name], variant, watch)


def train_sb3(
    workload: Workload,
    variant: str,
    watch: Stopwatch,
    library: str = "stable_baselines3",
    device: str = "cpu",
) -> None:
    """Stable-Baselines3, or a `library` with its interface, until `watch` raises `Finished`."""
    import gymnasium as gym
    import torch
    from stable_baselines3.common import env_util, logger, vec_env

    backend, _, threads = variant.partition("/")
    options: dict[str, Any] = {"n_envs": workload.n_envs, "vec_env_cls": getattr(vec_env, backend)}
    if workload.is_registered:
        options["env_kwargs"] = {"disable_env_checker": True}
    if backend == "SubprocVecEnv" and sys.platform == "linux":
        options["vec_env_kwargs"] = {"start_method": "fork"}  # or each worker imports torch
    if workload.is_atari:
        envs: Any = vec_env.VecFrameStack(
            env_util.make_atari_env(f"ale_py:{workload.env}", **options), 4
        )
    elif workload.is_registered:
        envs = env_util.make_vec_env(workload.env, **options)
    else:
        envs = env_util.make_vec_env(pkgutil.resolve_name(workload.env), **options)
    policy = "CnnPolicy" if workload.is_atari else "MlpPolicy"
    if isinstance(envs.observation_space, gym.spaces.Dict):
        policy = "MultiInputPolicy"
    if threads:
        torch.set_num_threads(int(threads))
    with contextlib.closing(envs):
        model = getattr(__import__(library), workload.algorithm)(
            policy,
            envs,
            policy_kwargs={"net_arch": list(workload.hidden_sizes)},
            device=device,
            **workload.settings,
        )
        model.set_logger(logger.Logger(None, []))  # or each `learn` makes a folder
        while True:
            watch.read(model.learn(workload.chunk, reset_num_timesteps=False).num_timesteps)


def sbx(name: str, variant: str, watch: Stopwatch) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # and it probes for no cloud accelerator
    train_sb3(WORKLOADS[name], variant, watch, "sbx")


def rltools(name: str, variant: str, watch: Stopwatch) -> None:
    """The variant 'build' only compiles, so that no measured start includes the compiler."""
    os.environ["MKL_NUM_THREADS"] = variant.partition("/")[2] or "1"
    tempfile.tempdir = processes.build_cache("rltools")  # it keeps its builds there
    import gymnasium as gym
    import rltools

    def make_env() -> Any:
        # It counts episodes' steps itself, and wants bounds of ±1. Only Pendulum's differ, and
        # weaker torques cost the same, so it is spared every wrapper.
        env = gym.make(workload.env).unwrapped
        env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
        env.spec = gym.spec(workload.env)  # with the time limit
        return env

    workload = WORKLOADS[name]
    module = getattr(rltools, workload.algorithm)(
        make_env,
        interface_name=name,
        enable_evaluation=False,
        EPISODE_STEP_LIMIT=gym.spec(workload.env).max_episode_steps,
        **_rltools_settings(workload),
    )
    if variant == "build":
        return processes.reply(None)
    state, steps = module.State(0), 0
    calls = 1 if workload.algorithm == "PPO" else workload.chunk  # PPO's step is a rollout
    while True:
        for _ in range(calls):
            state.step()
        watch.read(steps := steps + workload.chunk)


def _rltools_settings(workload: Workload) -> dict[str, Any]:
    s, is_ppo = workload.settings, workload.algorithm == "PPO"
    network = {
        "HIDDEN_DIM": workload.hidden_sizes[0],
        "NUM_LAYERS": len(workload.hidden_sizes) + 1,
        "ACTIVATION_FUNCTION": "TANH" if is_ppo else "RELU",
    }
    settings: dict[str, Any] = {"STEP_LIMIT": _ENDLESS, "N_ENVIRONMENTS": workload.n_envs}
    if is_ppo:
        settings |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": s["n_steps"], "N_EPOCHS": s["n_epochs"]}
        settings |= {"BATCH_SIZE": s["batch_size"], "ACTION_ENTROPY_COEFFICIENT": 0}
    else:
        network["BATCH_SIZE"] = s["batch_size"]
        settings["REPLAY_BUFFER_CAP"] = s["buffer_size"]
        settings["N_WARMUP_STEPS"] = max(s["learning_starts"], s["batch_size"])  # as it demands
    settings["OPTIMIZER_ALPHA"] = 1e-3 if workload.algorithm == "TD3" else 3e-4
    return settings | {f"{net}_{k}": v for net in ("ACTOR", "CRITIC") for k, v in network.items()}


def rejax(name: str, variant: str, watch: Stopwatch) -> None:
    """rejax's own `train`, compiled whole by JAX, on gymnax's version of the environment."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PJRT_NPROC"] = variant.partition("/")[2]  # the size of XLA's pool of threads
    import jax
    import rejax

    workload = WORKLOADS[name]
    ppo = rejax.PPO.create(**rejax_settings(workload)).replace(eval_callback=lambda *_: ())
    train_chunk = jax.jit(lambda state: ppo.train(train_state=state)[0])
    # With Python's numbers in the first state, the second call would compile again.
    state = jax.tree.map(
        lambda leaf: jax.numpy.asarray(leaf, jax.numpy.result_type(leaf)),
        jax.jit(ppo.init_state)(jax.random.PRNGKey(0)),
    )
    while True:
        state = jax.block_until_ready(train_chunk(state))
        watch.read(int(state.global_step))


def rejax_settings(workload: Workload) -> dict[str, Any]:
    """The arguments of `rejax.PPO.create`, with which each call of `train` is one chunk."""
    settings = workload.settings
    return {
        "env": workload.env,
        "agent_kwargs": {"hidden_layer_sizes": workload.hidden_sizes, "activation": "tanh"},
        "num_envs": workload.n_envs,
        "num_steps": settings["n_steps"],
        "num_minibatches": workload.n_envs * settings["n_steps"] // settings["batch_size"],
        "num_epochs": settings["n_epochs"],
        "ent_coef": 0.0,
        "total_timesteps": workload.chunk,
        "eval_freq": workload.chunk,
        "skip_initial_evaluation": True,
    }


def _serve(contender: str, name: str, variant: str) -> None:
    def report(reading: dict[str, float]) -> None:
        processes.reply(reading | {"versions": versions()})

    versions = functools.cache(lambda: processes.versions(*_PACKAGES[contender], *_ENVIRONMENTS))
    idle_steps = WORKLOADS[name].settings.get("learning_starts", 0)
    trainers: dict[str, Any] = {train.__name__: train for train in (ours, sb3, sbx, rltools, rejax)}
    with processes.replying_to_errors(), contextlib.suppress(Finished):
        trainers[contender](name, variant, Stopwatch(processes.requests(), report, idle_steps))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
