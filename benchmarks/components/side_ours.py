"""Our components, called as the trainer calls them."""

import functools
import tempfile
import types
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

import trainer
from benchmarks.components import cases, envs
from benchmarks.components.cases import BATCH, CAPACITY, FILL, GAMMA, ITEM, N_ENVS, Ways, floats
from trainer.accelerate.capture import Accelerator, Captured
from trainer.algorithms.core.algorithm import Setup
from trainer.algorithms.core.on_policy import Samples
from trainer.envs.factory import EnvFactory
from trainer.envs.spec import EnvSpec
from trainer.envs.vector.base import Step
from trainer.experience.batches import Batch
from trainer.experience.returns import lambda_returns
from trainer.experience.ring import Experience
from trainer.networks.layers import mlp
from trainer.run.build import build_run
from trainer.run.settings import Settings
from trainer.system.signals import StopSignal

PACKAGES = ("torch", "llvmlite", "numba")
OPTIONS: dict[str, Any] = {"threads": 1}
WARM_UP_CALLS = {"loss": 128}  # calls 1, 2, 4 and so on are checked against eager torch
_RNG = np.random.default_rng(0)


def _backend(parallel: bool) -> Any:
    return trainer.SubprocVecEnv if parallel else trainer.DummyVecEnv


def stepping(stack: ExitStack, parallel: bool, pixels: bool, wrapped: bool) -> Ways:
    stacking = [(trainer.FrameStack, {"n_frames": cases.FRAMES})] * wrapped
    factory = EnvFactory(envs.make, {"pixels": pixels, "clipped": wrapped}, stacking)
    vector = stack.enter_context(_backend(parallel)(factory, N_ENVS))
    vector.reset(0)
    shape, dtype = vector.spec.action_layout()
    action = np.zeros((N_ENVS, *shape), dtype)
    return {type(vector).__name__: functools.partial(vector.step, action)}


def collection(stack: ExitStack, parallel: bool, pixels: bool) -> Ways:
    settings = Settings(
        env_class=envs.make,
        env_kwargs={"pixels": pixels},
        vec_env_class=_backend(parallel),
        algorithm=functools.partial(
            trainer.PPO, n_steps=cases.ROLLOUT, hidden_sizes=() if pixels else (64, 64)
        ),
        n_envs=N_ENVS,
        eval_every=0,
        device="cpu",
        num_threads=1 if OPTIONS["threads"] == 1 else None,
    )
    run: Any = build_run(settings, Path())  # it writes nothing
    stack.callback(run.close)
    stack.enter_context(run.process_state)
    stop = StopSignal()

    def call() -> Any:
        run.cycle.collect(stop)
        return run.agent.algorithm.samples(run.agent.experience, cases.LAMBDA)

    return {"Collector": call}


def returns(stack: ExitStack, estimator: str, envs: int, steps: int) -> Ways:
    reward, value, next_value, terminated = cases.trajectories(steps, envs)
    flags, lam = (terminated, np.zeros_like(terminated)), cases.lambda_of(estimator)
    target = functools.partial(lambda_returns, reward, next_value, *flags, GAMMA, lam)
    return {"lambda_returns": (lambda: target() - value) if estimator == "GAE" else target}


def loss(stack: ExitStack, name: str, size: int, backward: bool) -> Ways:
    algorithm, accelerator = make_algorithm(name), Accelerator(max_threads=OPTIONS["threads"])

    def compute(batch: Any) -> list[torch.Tensor]:
        with torch.set_grad_enabled(backward):
            pairs = _losses(algorithm, batch)
        gradients = [optimizer.gradient(value) for value, optimizer in pairs if backward]
        return [value.detach() for value, _ in pairs] + gradients

    captured = Captured(compute, name, accelerator)
    call = functools.partial(captured, _batch(name, algorithm.spec, size))
    call()
    return {"eager" if captured.fallback else "replayed": call}


def make_algorithm(name: str) -> Any:
    sizes = {"observation": cases.OBSERVATIONS, "hidden": cases.HIDDEN}
    boxes: Any = {key: spaces.Box(-1, 1, (size,)) for key, size in sizes.items()}
    if name == "DQN":
        spec = EnvSpec.of(boxes["observation"], spaces.Discrete(cases.ACTIONS))
        return trainer.DQN(Setup(spec), hidden_sizes=cases.DQN_SIZES, activation="tanh")
    return getattr(trainer, name)(
        Setup(EnvSpec.of(spaces.Dict(boxes), spaces.Box(-1, 1, (cases.ACTIONS,)))),
        hidden_sizes=cases.ACTOR_SIZES,
        critic_hidden_sizes=cases.HEAD_SIZES,
        activation="tanh",
        actor_keys=["observation"],
        critic_keys=["hidden"],
        **{"n_sampled_actions": 15} if name == "CQL" else {},  # 2×15, as TorchRL's 3×10
    )


def _batch(name: str, spec: EnvSpec, size: int) -> Any:
    layout, number = spec.observation_layout(), floats(size)
    obs, next_obs = (
        {key: floats(size, *shape, seed=seed) for key, (shape, _) in layout.items()}
        for seed in (1, 2)
    )
    rows = np.arange(size)
    action = rows % cases.ACTIONS if name == "DQN" else floats(size, cases.ACTIONS)
    if name in cases.ON_POLICY:
        return Samples(obs, action, number - 4, number, number, number)
    return Batch(obs, action, number, np.full_like(number, GAMMA), next_obs, 1 + number, rows)


def _losses(algorithm: Any, batch: Any) -> list[tuple[torch.Tensor, Any]]:
    """Every loss of an update, with the optimiser that descends it."""
    if hasattr(algorithm, "loss"):
        return [(algorithm.loss(batch)[0], algorithm.optimizer)]
    critic, actor = algorithm.critic_optimizer, algorithm.actor_optimizer
    if hasattr(algorithm, "value_loss"):
        value_loss, advantage = algorithm.value_loss(batch)
        both = value_loss + algorithm.critic_loss(batch)[0]
        return [(both, critic), (algorithm.actor_loss(batch, advantage), actor)]
    if not hasattr(algorithm, "temperature"):
        return [(algorithm.critic_loss(batch)[0], critic), (algorithm.actor_loss(batch), actor)]
    temperature = algorithm.temperature
    actor_loss, entropy = algorithm.actor_loss(batch, alpha := temperature())
    return [
        (algorithm.critic_loss(batch, alpha)[0], critic),
        (actor_loss, actor),
        (temperature.loss(entropy, batch.obs), temperature.optimizer),
    ]


def _sampler(name: str, return_steps: int = 1) -> Any:
    sampler = {
        "uniform": trainer.Uniform,
        "without replacement": trainer.WithoutReplacement,
        "prioritised": lambda: trainer.Prioritized(cases.ALPHA, cases.BETA),
        "slices": lambda: trainer.Slices(cases.SLICE),
    }[name]()
    sampler.prepare(
        types.SimpleNamespace(rng=_RNG, gamma=GAMMA, return_steps=return_steps, batch_size=BATCH)
    )
    return sampler


def _ring(layout: Any, capacity: int, first: Step, storage: str = "memory") -> Experience:
    folder, n_envs = Path(tempfile.gettempdir()) if storage == "disk" else None, len(first.reward)
    ring = Experience(layout, ((1,), np.dtype(np.float32)), n_envs, capacity // n_envs, (), folder)
    ring.begin(first.obs)
    return ring


def _step(layout: Any, n_envs: int) -> tuple[np.ndarray, Step]:
    obs, no = cases.observations(layout, n_envs), np.zeros(n_envs, bool)
    return floats(n_envs, 1), Step(obs, floats(n_envs), no, no, obs)


def _episodes(layout: Any, storage: str) -> Experience:
    action, step = _step(layout, 1)
    ring, last = _ring(layout, CAPACITY, step, storage), step._replace(ended=[0])
    for count in range(1, CAPACITY + 1):
        ends = count % cases.EPISODE == 0
        ring.add(action, last._replace(terminated=~step.terminated) if ends else step)
    return ring


def n_step(stack: ExitStack) -> Ways:
    ring, sampler = _episodes(cases.VECTOR, "memory"), _sampler("uniform", cases.N_STEPS)
    return {"Uniform": lambda: sampler.sample(ring, BATCH)}


def sample(stack: ExitStack, storage: str, sampler: str) -> Ways:
    ring, made = _episodes(ITEM, storage), _sampler(sampler)
    return {type(made).__name__: lambda: made.sample(ring, BATCH)}


def fill(stack: ExitStack, storage: str, sampler: str) -> Ways:
    action, step = _step(ITEM, FILL)

    def call() -> Batch:
        (ring := _ring(ITEM, CAPACITY, step, storage)).add(action, step)
        return _sampler(sampler).sample(ring, 1)

    return {"Experience": call}


def add_singly(stack: ExitStack, storage: str) -> Ways:
    action, step = _step(ITEM, 1)
    return {"Experience": functools.partial(_ring(ITEM, FILL, step, storage).add, action, step)}


def extend(stack: ExitStack, capacity: int) -> Ways:
    action, step = _step(cases.SCALAR, CAPACITY)
    ring, sampler = _ring(cases.SCALAR, capacity, step), _sampler("uniform")

    def call() -> Batch:
        ring.add(action, step)
        return sampler.sample(ring, 3)

    return {"Experience": call}


def _prioritised(capacity: int) -> tuple[Experience, Any]:
    action, step = _step(cases.SCALAR, CAPACITY)
    ring, sampler = _ring(cases.SCALAR, capacity, step), _sampler("prioritised")
    while len(ring) < capacity:
        ring.add(action, step)
    sampler.sample(ring, 1)
    sampler.report(np.arange(capacity), cases.priorities(capacity))
    return ring, sampler


def large_draw(stack: ExitStack, capacity: int) -> Ways:
    ring, sampler = _prioritised(capacity)
    return {"Prioritized": lambda: sampler.sample(ring, 65_536)}


def reprioritise(stack: ExitStack) -> Ways:
    ring, sampler = _prioritised(1_000_000)
    indices, errors = sampler.sample(ring, BATCH).indices, cases.priorities(BATCH)
    return {"Prioritized": lambda: sampler.report(indices, errors)}


def polyak(stack: ExitStack, width: int) -> Ways:
    network = mlp([cases.OBSERVATIONS, width, width, width, cases.ACTIONS], "tanh")
    trainer.Optimizer(network.parameters(), 1e-3)  # as in training, it makes them one vector
    target = trainer.Target(network)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    torch.set_num_threads(OPTIONS["threads"])
    return {"Target": lambda: target.follow(cases.TAU)}
