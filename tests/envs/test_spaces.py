"""Any space: generated ones through the whole trainer, and each kind learned."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

import trainer
from support.envs import UNIT, Spaces, Walk, assert_in_space
from support.onnx_models import session_of
from support.runs import ALGORITHMS, BOX_ONLY, DISCRETE_ONLY, ON_POLICY, metrics, small, train
from trainer.deploy.onnx_export import to_onnx
from trainer.envs.spaces import describe, leaves_of, rebuild
from trainer.run.stored_policy import read_policy
from trainer.storage.checkpoints import find_checkpoint

OBSERVATIONS = [
    Box(-1, 1, (), np.float32),
    Box(-np.inf, np.inf, (2, 3), np.float64),
    Box(-5, 5, (2,), np.int16),
    Box(0, 1, (3,), bool),
    Box(0, 255, (5, 4, 3), np.uint8),
    Discrete(4, start=-2),
    MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-1, 0]]),
    MultiBinary([2, 2]),
]
BOXES = [
    Box(np.array([-1, 10], "f"), np.array([5, 10.5], "f")),
    Box(-0.1, 0.7, (2, 2), np.float64),
    Box(np.array([-np.inf, 0, -np.inf], "f"), np.array([np.inf, np.inf, 2], "f")),
    Box(-2, 2, (), np.float32),
    Box(-3, 3, (2,), np.int32),
]
DISCRETES = [
    Discrete(3, start=5),
    MultiDiscrete([[2, 3], [3, 3]], start=[[1, 0], [0, -4]]),
    MultiBinary(3),
]
KEYS = ["a", "a.b", "b", "training", "with space/and slash", "action_mask", "é", 3]


def generate(rng, leaves, depth):
    kind = rng.integers(3) if depth else 0
    if kind == 0:
        return rebuild(describe(leaves[rng.integers(len(leaves))], ""))
    parts = [generate(rng, leaves, depth - 1) for _ in range(rng.integers(1, 4))]
    keys = [KEYS[i] for i in rng.permutation(len(KEYS))]
    return Tuple(parts) if kind == 1 else Dict(list(zip(keys, parts, strict=False)))


@pytest.mark.parametrize("seed", range(30))
def test_spaces_survive_json_and_their_leaves_have_distinct_names(seed):
    space = generate(np.random.default_rng(seed), OBSERVATIONS + BOXES, 3)
    assert rebuild(json.loads(json.dumps(describe(space, "observation")))) == space
    leaves = leaves_of(space, "observation")
    assert len({leaf.name for leaf in leaves}) == len(leaves)
    assert all(leaf.pick(space.sample()) in leaf.space for leaf in leaves)


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize(  # one for each kind of policy
    "seed", [*map(ALGORITHMS.index, ["PPO", "DQN", "TD3", "SAC"]), len(ALGORITHMS)]
)
def test_generated_spaces_train_resume_and_export(seed, tmp_path, caplog):
    rng, name = np.random.default_rng(seed), ALGORITHMS[seed % len(ALGORITHMS)]
    actions = BOXES * (name not in DISCRETE_ONLY) + DISCRETES * (name not in BOX_ONLY)
    action_space = generate(rng, actions, 2 * (name in ON_POLICY))
    masks = (
        rng.choice(["info", "method"])
        if isinstance(action_space, Discrete | MultiDiscrete)
        else None
    )
    kwargs = {
        "observation_space": generate(rng, OBSERVATIONS, 2),
        "action_space": action_space,
        "masks": masks,
    }
    has_memory = name in ("SAC", "PQN") or seed == len(ALGORITHMS)  # which is PPO again
    options = {"recurrent": "gru", "sequence_length": 4} if has_memory else {}
    options |= (
        {"exploration_fraction": 0, "exploration_final_eps": 0.5} if name in DISCRETE_ONLY else {}
    )
    settings = {"env_class": Spaces, "env_kwargs": kwargs, "algorithm": small(name, **options)}
    settings |= {"normalize_observations": seed % 2 == 0, "eval_every": 1}
    train(tmp_path / "whole", **settings, n_epochs=2)
    for epochs in (1, 2):
        train(tmp_path / "parts", **settings, n_epochs=epochs)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert "eager" not in caplog.text

    env, policy = Spaces(**kwargs), trainer.load_policy(tmp_path / "whole")
    obs, _ = env.reset(seed=0)
    action = policy.act(obs, action_mask=env.mask if masks else None)
    env.step(action)
    assert_in_space(policy.act(obs, deterministic=False), action_space)

    network = read_policy(find_checkpoint(tmp_path / "whole", "last", ("policy",)))
    session = session_of(to_onnx(network, []).data)
    env.reset(seed=0)
    inputs = {
        leaf.name: np.asarray(leaf.pick(obs), leaf.dtype)[None]
        for leaf in network.spec.observations
    }
    inputs |= {"action_mask": env.mask[None]} if masks else {}
    inputs |= {"state_in": np.zeros((1, 64), "f")} if "recurrent" in options else {}
    for leaf, exported in zip(network.spec.actions, session.run(None, inputs), strict=False):
        assert exported.dtype == leaf.dtype
        wanted = np.asarray(leaf.pick(action), float)
        # A side with no limit is stretched by a logarithm, and so is the rounding of a tanh.
        stretch = np.exp(np.abs(wanted).clip(max=14)) * np.isinf([leaf.low, leaf.high]).any(0)
        np.testing.assert_array_less(np.abs(exported[0] - wanted), 1e-4 + 3e-7 * stretch)


class Cue(gym.Env):
    """Shows one of two fixed observations, and pays for coming close to that one's action."""

    def __init__(self, observation_space, action_space, cues=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.cues, self.answers = cues or two_samples(observation_space), two_samples(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers(2)
        return self.cues[self.shown], {}

    def step(self, action):
        assert_in_space(action, self.action_space)
        return self.cues[0], 1 - 2 * self.distance(action, self.shown), True, False, {}

    def distance(self, action, cue):
        """As a share of the distance between the two answers."""
        given, *answers = (
            gym.spaces.flatten(self.action_space, a).astype(float) for a in (action, *self.answers)
        )
        return np.abs(given - answers[cue]).sum() / np.abs(answers[0] - answers[1]).sum()


def two_samples(space):
    space.seed(3)
    samples = [space.sample() for _ in range(20)]
    flat = np.array([gym.spaces.flatten(space, sample) for sample in samples], float)
    return [samples[0], samples[np.abs(flat - flat[0]).sum(1).argmax()]]


def lit(shape, channels_last):
    """Two pictures: the top half lit, and the bottom half."""
    first = np.zeros(shape, np.uint8)
    rows = np.moveaxis(first, 0 if channels_last or len(shape) == 2 else 1, 0)
    rows[: len(rows) // 2] = 255
    return [first, 255 - first]


NESTED = Dict({"arm": Tuple([Discrete(3), Dict({"x.y": UNIT})]), "flags": MultiBinary(2)})
KINDS = {
    **{
        f"observation {i}": (space, Discrete(2), None)
        for i, space in enumerate([*OBSERVATIONS, NESTED])
    },
    **{
        f"image {shape}": (Box(0, 255, shape, np.uint8), Discrete(2), lit(shape, last))
        for shape, last in [((40, 36, 3), True), ((3, 36, 40), False), ((36, 36), False)]
    },
    **{f"action {i}": (Discrete(2), space, None) for i, space in enumerate(BOXES + DISCRETES)},
    "mixed action": (
        Discrete(2),
        Dict(move=UNIT, tools=Tuple([Discrete(3), MultiBinary(2)])),
        None,
    ),
}


@pytest.mark.parametrize("off_policy", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_space_is_learned(kind, off_policy, tmp_path):
    observation_space, action_space, cues = KINDS[kind]
    name = "PPO" if not off_policy else "SAC" if isinstance(action_space, Box) else "DQN"
    if off_policy and kind == "mixed action":
        with pytest.raises(trainer.ConfigError, match="Use @PPO or @A2C"):
            train(
                tmp_path,
                env_class=Cue,
                env_kwargs={"observation_space": observation_space, "action_space": action_space},
                algorithm=small(name),
            )
        return
    options = {"learning_rate": 1e-3 if cues else 1e-2, "batch_size": 32}
    options |= {"buffer_size": 2000, "train_freq": 2} if off_policy else {}
    options |= {"ent_coef": 0.003} if name == "SAC" else {}
    kwargs = {"observation_space": observation_space, "action_space": action_space, "cues": cues}
    epochs = 100 if "action" in kind else 8
    train(
        tmp_path,
        env_class=Cue,
        env_kwargs=kwargs,
        algorithm=small(name, **options),
        n_envs=4,
        n_epochs=epochs,
        eval_every=0,
    )
    env, policy = Cue(**kwargs), trainer.load_policy(tmp_path)
    assert max(env.distance(policy.act(env.cues[cue]), cue) for cue in (0, 1)) < 0.3


def test_the_actor_needs_none_of_the_critics_keys(tmp_path):
    kwargs = {"observation_space": Dict(seen=UNIT, secret=Dict(x=UNIT)), "action_space": UNIT}
    for name in ("PPO", "SAC"):
        algorithm = small(name, actor_keys=["seen"], critic_keys=["seen", "secret"])
        train(tmp_path / name, env_class=Spaces, env_kwargs=kwargs, algorithm=algorithm)
        assert trainer.load_policy(tmp_path / name).act({"seen": [0.5]}) in UNIT
    with pytest.raises(trainer.ConfigError, match="no 'sen'. Did you mean 'seen'"):
        train(
            tmp_path / "slip",
            env_class=Spaces,
            env_kwargs=kwargs,
            algorithm=small("PPO", actor_keys=["sen"]),
        )


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (
            Dict(a=Sequence(UNIT)),
            UNIT,
            "observation.a space is a Sequence, which has no fixed size",
        ),
        (Graph(UNIT, None), UNIT, "Graph, which has no fixed size. Add a wrapper"),
        (UNIT, Text(3), "action space is a Text, which is not supported"),
    ],
)
def test_a_space_we_cannot_serve_is_named(observation_space, action_space, message, tmp_path):
    kwargs = {"observation_space": observation_space, "action_space": action_space}
    with pytest.raises(trainer.ConfigError, match=message):
        train(tmp_path / "run", env_class=Spaces, env_kwargs=kwargs)
    assert not (tmp_path / "run").exists()


class Stuck(Walk):
    def action_masks(self):
        return [self.t < 3] * 3


def test_a_mask_with_no_legal_action_is_named_unless_the_episode_is_over(tmp_path):
    train(tmp_path / "fine", env_class=Stuck, env_kwargs={"limit": 3})
    with pytest.raises(trainer.RunError, match=r"step 3 .* mask allows no action"):
        train(tmp_path / "stuck", env_class=Stuck)


class Untidy(Walk):
    """Walk, with the habits of real environments."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        obs = obs.tolist() if self.t % 2 else obs.astype(np.float64)
        reward = np.array([reward]) if self.t % 2 else np.float64(reward)
        info |= {
            f"key{self.t}": "text",
            "lock": (x for x in ()),
            "array": np.zeros(3),
            "nan": np.nan,
        }
        return obs, reward, np.bool_(terminated), int(truncated), info


def test_an_untidy_environment_trains_like_a_tidy_one(tmp_path):
    train(tmp_path / "tidy")
    train(tmp_path / "untidy", env_class=Untidy, vec_env_class="SubprocVecEnv")
    assert metrics(tmp_path / "untidy") == metrics(tmp_path / "tidy")
