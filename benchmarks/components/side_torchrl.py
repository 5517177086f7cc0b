"""TorchRL's components."""

import functools
import os
import sys
from contextlib import ExitStack
from typing import Any

import torch
from tensordict import TensorDict
from tensordict import nn as tnn
from torch import nn
from torchrl import collectors, data, modules, objectives
from torchrl import envs as rl_envs
from torchrl.objectives.value import functional

from benchmarks import processes
from benchmarks.components import cases, envs
from benchmarks.components.cases import ACTIONS, BATCH, CAPACITY, FILL, GAMMA, ITEM, N_ENVS, Ways

PACKAGES = ("torch", "tensordict", "torchrl")
OPTIONS: dict[str, Any] = {"compile": False}


def _floats(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.from_numpy(cases.floats(*shape, seed=seed))


def _one(*arguments: bool) -> Any:
    return rl_envs.GymWrapper(envs.make(*arguments), categorical_action_encoding=True)


def _vector(stack: ExitStack, parallel: bool, *arguments: bool) -> Any:
    make = functools.partial(_one, *arguments)
    if parallel:
        method = "fork" if sys.platform == "linux" else None  # or each worker imports torch
        vector = rl_envs.ParallelEnv(N_ENVS, make, mp_start_method=method)
    else:
        vector = rl_envs.SerialEnv(N_ENVS, make)
    stack.callback(vector.close, raise_if_closed=False)
    return vector


def _stepper(vector: Any) -> Any:
    state, action = vector.reset(), torch.zeros(N_ENVS, dtype=torch.int64)

    @torch.no_grad()
    def call() -> None:
        nonlocal state
        state = vector.step_and_maybe_reset(state.set("action", action))[1]

    return call


def stepping(stack: ExitStack, parallel: bool, pixels: bool, wrapped: bool) -> Ways:
    first = _vector(stack, parallel, pixels, wrapped, wrapped)
    ways = {type(first).__name__: _stepper(first)}
    if wrapped:
        frames = rl_envs.CatFrames(cases.FRAMES, -3 if pixels else -1, _keys(first))
        transforms = rl_envs.Compose(rl_envs.RewardClipping(-1.0, 1.0), frames)
        plain = _vector(stack, parallel, pixels)
        ways["transforms"] = _stepper(rl_envs.TransformedEnv(plain, transforms))
    return ways


def _keys(vector: Any) -> list[str]:
    return list(vector.observation_spec.keys())


class _Scaled(nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return image / 255


def collection(stack: ExitStack, parallel: bool, pixels: bool) -> Ways:
    vector = _vector(stack, parallel, pixels)
    network: nn.Module = _mlp(4, 2, (64, 64))
    if pixels:
        convolutions = modules.ConvNet(
            3, None, [32, 64, 64], [8, 4, 3], [4, 2, 1], activation_class=nn.ReLU
        )
        dense = nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, 2)
        network = nn.Sequential(_Scaled(), convolutions, *dense)
    policy = modules.ProbabilisticActor(
        tnn.TensorDictModule(network, _keys(vector), ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    collector = collectors.Collector(
        vector, policy, frames_per_batch=N_ENVS * cases.ROLLOUT, return_same_td=True
    )
    stack.callback(collector.shutdown)
    return {"Collector": iter(collector).__next__}


def returns(stack: ExitStack, estimator: str, envs: int, steps: int) -> Ways:
    reward, value, next_value, done = (
        torch.from_numpy(array.T.copy())[..., None] for array in cases.trajectories(steps, envs)
    )
    leading: Any
    name, leading = {
        "TD(0)": ("td0_return_estimate", [GAMMA]),
        "TD(1)": ("td1_return_estimate", [GAMMA]),
        "TD(λ)": ("td_lambda_return_estimate", [GAMMA, cases.LAMBDA]),
        "GAE": ("generalized_advantage_estimate", [GAMMA, cases.LAMBDA, value]),
    }[estimator]
    found = {"plain": name, "vectorised": f"vec_{name}"}
    return {
        way: functools.partial(getattr(functional, fn), *leading, next_value, reward, done)
        for way, fn in found.items()
        if hasattr(functional, fn)
    }


def _mlp(inputs: int, outputs: int, sizes: Any) -> nn.Module:
    return modules.MLP(inputs, outputs, num_cells=list(sizes), activation_class=nn.Tanh)


def _q_actor(sizes: Any) -> Any:
    spec = data.Categorical(ACTIONS)
    return modules.QValueActor(_mlp(cases.OBSERVATIONS, ACTIONS, sizes), spec=spec)


class _Actor(nn.Sequential):
    """Some losses hand a critic only the keys that the actor reads, so it is given `hidden`."""

    def forward(self, observation: torch.Tensor, hidden: Any = None) -> Any:
        return super().forward(observation)


def _objective(name: str, **ensemble: bool) -> Any:
    spec = data.Bounded(-1, 1, (ACTIONS,))
    actor = functools.partial(_mlp, cases.OBSERVATIONS, sizes=cases.ACTOR_SIZES)
    q = _mlp(cases.HIDDEN + ACTIONS, 25 if name == "TQC" else 1, cases.HEAD_SIZES)
    critic = modules.ValueOperator(q, ["hidden", "action"])
    value = modules.ValueOperator(_mlp(cases.HIDDEN, 1, cases.HEAD_SIZES), ["hidden"])

    def stochastic(network: nn.Module, distribution: Any) -> Any:
        return modules.ProbabilisticActor(
            tnn.TensorDictModule(network, ["observation", "hidden"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            spec=spec,
            distribution_class=distribution,
            return_log_prob=True,
        )

    if name == "DQN":
        return objectives.DQNLoss(_q_actor(cases.DQN_SIZES), loss_function="smooth_l1")
    if name in cases.ON_POLICY:
        network = _Actor(actor(ACTIONS), tnn.AddStateIndependentNormalScale(ACTIONS))
        pair = stochastic(network, modules.IndependentNormal), value
        if name == "PPO":
            return objectives.ClipPPOLoss(*pair, loss_critic_type="l2", normalize_advantage=True)
        kind = objectives.A2CLoss if name == "A2C" else objectives.ReinforceLoss
        return kind(*pair, loss_critic_type="l2")
    if name in ("DDPG", "TD3"):
        pair = modules.Actor(_Actor(actor(ACTIONS), nn.Tanh()), ["observation", "hidden"]), critic
        if name == "DDPG":
            return objectives.DDPGLoss(*pair, delay_actor=True)
        return objectives.TD3Loss(*pair, action_spec=spec, loss_function="l2", **ensemble)
    network = _Actor(actor(2 * ACTIONS), tnn.NormalParamExtractor())
    settings = {"num_qvalue_nets": 2} if name == "TQC" else {"loss_function": "l2"}
    others = (critic, value) if name == "IQL" else (critic,)
    kind = getattr(objectives, f"{name}Loss")
    return kind(stochastic(network, modules.TanhNormal), *others, **settings, **ensemble)


def _batch(name: str, size: int) -> Any:
    now, following = (
        {
            "observation": _floats(size, cases.OBSERVATIONS, seed=seed),
            "hidden": _floats(size, cases.HIDDEN, seed=seed),
        }
        for seed in (1, 2)
    )
    number, no = _floats(size, 1), torch.zeros(size, 1, dtype=torch.bool)
    now["action"] = torch.arange(size) % ACTIONS if name == "DQN" else _floats(size, ACTIONS)
    if name in cases.ON_POLICY:
        now |= {"action_log_prob": number[:, 0] - 4, "advantage": number, "value_target": number}
    following |= {"reward": number, "done": no, "terminated": no}
    return TensorDict({**now, "next": following}, [size])


def loss(stack: ExitStack, name: str, size: int, backward: bool) -> Ways:
    batch, ways = _batch(name, size), {"eager": _objective(name)}
    if name not in ("DQN", "DDPG", *cases.ON_POLICY):
        ways["eager without vmap"] = _objective(name, deactivate_vmap=True)
    if OPTIONS["compile"]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = processes.build_cache("inductor")
        torch.compiler.reset()
        ways["compiled"] = torch.compile(_objective(name))

    def call(objective: Any, parameters: list[nn.Parameter]) -> None:
        with torch.set_grad_enabled(backward):
            found = objective(batch.copy())
        if backward:
            torch.autograd.backward([v for key, v in found.items() if key.startswith("loss")])
            for parameter in parameters:
                parameter.grad = None

    return {k: functools.partial(call, way, list(way.parameters())) for k, way in ways.items()}


def _transitions(layout: dict[str, Any], count: int) -> Any:
    obs, following = (
        {name: torch.from_numpy(leaf) for name, leaf in cases.observations(layout, count).items()}
        for _ in "ab"
    )
    done = (torch.arange(1, count + 1) % cases.EPISODE == 0)[:, None]
    following |= {"reward": _floats(count, 1), "done": done}
    return TensorDict({**obs, "action": _floats(count, 1), "next": following}, [count])


def _buffer(
    capacity: int, storage: str = "memory", sampler: str = "uniform", batch: int | None = None
) -> Any:
    chooser = {
        "uniform": data.RandomSampler,
        "without replacement": lambda: data.SamplerWithoutReplacement(drop_last=bool(batch)),
        "prioritised": lambda: data.PrioritizedSampler(capacity, cases.ALPHA, cases.BETA),
        "slices": lambda: data.SliceSampler(
            slice_len=cases.SLICE, end_key=("next", "done"), cache_values=True, truncated_key=None
        ),
    }[sampler]()
    kind = data.LazyMemmapStorage if storage == "disk" else data.LazyTensorStorage
    return data.ReplayBuffer(storage=kind(capacity), sampler=chooser, batch_size=batch)


def sample(stack: ExitStack, storage: str, sampler: str) -> Ways:
    buffer = _buffer(CAPACITY, storage, sampler, BATCH)
    buffer.extend(_transitions(ITEM, CAPACITY))
    return {"ReplayBuffer": lambda: buffer.sample(BATCH)}


def fill(stack: ExitStack, storage: str, sampler: str) -> Ways:
    items = _transitions(ITEM, FILL)

    def call() -> None:
        buffer = _buffer(CAPACITY, storage, sampler)
        buffer.extend(items)
        buffer.sample(1)

    return {"ReplayBuffer": call}


def add_singly(stack: ExitStack, storage: str) -> Ways:
    buffer, items = _buffer(FILL, storage), _transitions(ITEM, 1)
    return {
        "add": functools.partial(buffer.add, items[0]),
        "extend": functools.partial(buffer.extend, items),
    }


def extend(stack: ExitStack, capacity: int) -> Ways:
    buffer, items = _buffer(capacity), _transitions(cases.SCALAR, CAPACITY)
    return {"ReplayBuffer": lambda: (buffer.extend(items), buffer.sample(3))}


def _prioritised(capacity: int) -> Any:
    buffer = _buffer(capacity, sampler="prioritised")
    indices = buffer.extend(_transitions(cases.SCALAR, capacity))
    buffer.update_priority(indices, torch.from_numpy(cases.priorities(capacity)))
    return buffer


def large_draw(stack: ExitStack, capacity: int) -> Ways:
    return {"PrioritizedSampler": functools.partial(_prioritised(capacity).sample, 65_536)}


def reprioritise(stack: ExitStack) -> Ways:
    buffer, errors = _prioritised(1_000_000), torch.from_numpy(cases.priorities(BATCH))
    indices = buffer.sample(BATCH, return_info=True)[1]["index"]
    return {"PrioritizedSampler": lambda: buffer.update_priority(indices, errors)}


def polyak(stack: ExitStack, width: int) -> Ways:
    objective = objectives.DQNLoss(_q_actor([width] * 3))
    return {"SoftUpdate": objectives.SoftUpdate(objective, tau=cases.TAU).step}
