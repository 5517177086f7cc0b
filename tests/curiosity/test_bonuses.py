"""Bonuses against their papers' formulas, and the pairs that reachability is learned from."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import trainer
from trainer.accelerate.capture import Accelerator
from trainer.algorithms.core.learner import Setup
from trainer.curiosity.base import Steps
from trainer.curiosity.icm import ActionCode
from trainer.curiosity.memory import EpisodicMemory
from trainer.curiosity.pairs import History
from trainer.envs.spec import EnvSpec


def make(kind, size=1, n_envs=1, actions=None, accelerate=True, **settings):
    spec = EnvSpec.of(spaces.Box(-99, 99, (size,)), actions or spaces.Discrete(2))
    return kind(Setup(spec, n_envs, accelerator=Accelerator(accelerate)), **settings)


def steps_of(reached, last=None, skipped=None, before=None, action=None):
    """From [time, env, ...] observations. `before` is the row of `last` that came before."""
    reached = np.asarray(reached, np.float32)
    last = np.zeros(reached.shape[:2], bool) if last is None else np.asarray(last)
    skipped = np.zeros_like(last) if skipped is None else skipped
    first = np.vstack([np.zeros_like(last[0]) if before is None else before, last[:-1]])
    obs = {"observation": reached.reshape(last.size, -1)}
    action = np.zeros(last.size, np.int64) if action is None else action
    return Steps(obs, action, obs, first.ravel(), last.ravel(), skipped.ravel())


def set_linear(network, weight):
    (layer,) = (part for part in network.modules() if isinstance(part, nn.Linear))
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(weight))
        layer.bias.zero_()


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("accelerate", [True, False])
def test_the_episodic_bonus_is_the_papers_on_a_worked_example(accelerate):
    """The embedding is the position, so the comparator gives σ(2 − d²)."""
    bonus = make(
        trainer.EpisodicCuriosity, accelerate=accelerate, hidden_sizes=[], embedding_size=1
    )
    set_linear(bonus.embedding, [[1.0]])
    bonus.setup.clock.gradient_steps = 1
    last = np.array([[False]] * 5 + [[True], [False]])
    found = bonus.bonus(steps_of(np.reshape([0, 1, 2, 4, 4, 4, 4], (7, 1, 1)), last))
    similarity = [
        0,  # the memory is empty, and takes 0
        sigmoid(1),  # which is over a half, so 1 is not stored
        sigmoid(-2),  # 2 is
        0.1 * sigmoid(-14) + 0.9 * sigmoid(-2),  # the 90th percentile of two, and 4 is stored
        0.2 * sigmoid(-2) + 0.8 * sigmoid(2),  # of three
    ]
    assert found[:5] == pytest.approx([0.5 - s for s in similarity], abs=1e-6)
    assert found[6] == 0.5 and bonus.memory.sizes.tolist() == [1]  # a new episode
    assert not any(captured.fallback for captured in bonus.captured)


def one_step_at_a_time(memories, reached, last, victims, score, capacity, percentile, threshold):
    similarity = np.zeros(last.shape)
    for t, env in np.ndindex(last.shape):
        memory, x = memories[env], reached[t, env]
        if last[t, env]:
            memory.clear()
            continue
        if memory:
            similarity[t, env] = np.percentile([score(m, x) for m in memory], percentile)
        if similarity[t, env] < threshold:
            slot = len(memory) if len(memory) < capacity else victims[t, env]
            memory[slot : slot + 1] = [x]
    return similarity.ravel()


@pytest.mark.parametrize("seed", range(12))
def test_the_batched_scan_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    capacity, percentile = rng.choice([1, 3, 17, 40]), rng.choice([0, 37.5, 90, 100])
    rule = int(capacity), percentile, rng.choice([0.3, 0.5, 1.0])
    layout = {"observation": ((2,), np.dtype(np.float32))}
    memory = EpisodicMemory(layout, (3, rule[0], 2), *rule[1:], block=int(rng.choice([1, 7, 32])))
    plain, before = [[], [], []], None
    for stretch in (1.0, 0.5, 2.0):  # the embedding changes between rollouts

        def embed(obs, stretch=stretch):
            return stretch * obs["observation"]

        def compare(stored, current):
            return 2 - ((stored[:, None] - current[:, :, None]) ** 2).sum(3)

        def score(a, b, stretch=stretch):
            return sigmoid(2 - (stretch**2 * (a - b) ** 2).sum())

        reached, last = rng.normal(size=(45, 3, 2)).astype("f"), rng.random((45, 3)) < 0.02
        memory.embed_again(embed)
        steps = steps_of(reached, last, before=before)
        found, sizes = memory.visit(steps, embed, compare, np.random.default_rng(seed))
        victims, before = np.random.default_rng(seed).integers(capacity, size=last.shape), last[-1]
        expected = one_step_at_a_time(plain, reached, last, victims, score, *rule)
        assert found == pytest.approx(expected, abs=1e-5) and sizes.max() <= capacity
        assert memory.sizes.tolist() == [len(one) for one in plain]


@pytest.mark.parametrize("comparator", ["distance", "mlp"])
def test_a_comparators_table_holds_its_scores_of_pairs(comparator):
    compare = make(trainer.EpisodicCuriosity, comparator=comparator).compare
    stored, current = 100 + torch.randn(2, 5, 32) / 4, 100 + torch.randn(2, 3, 32) / 4
    table = compare.table(stored, current)
    for env, t, m in np.ndindex(2, 3, 5):
        pair = compare(stored[env, m][None], current[env, t][None])
        assert table[env, t, m].item() == pytest.approx(pair.item(), abs=1e-4)


def test_training_embeds_the_memory_again():
    bonus = make(trainer.EpisodicCuriosity, train_every=1, gradient_steps=2, batch_size=16)
    steps = steps_of(np.arange(60).reshape(60, 1, 1))
    assert not bonus.bonus(steps).any()  # an untrained network pays nothing
    before = bonus.memory.state_dict()["embeddings"]
    bonus.learn(steps)
    state = bonus.memory.state_dict()
    now = bonus.embedding({"observation": torch.tensor(state["obs"]["observation"])}).detach()
    assert state["embeddings"] == pytest.approx(now.numpy(), abs=1e-4)
    assert abs(state["embeddings"] - before).max() > 0.01 and bonus.bonus(steps).any()


def labelled_history(rng, rows, rollout, ending):
    """Each observation is (episode, time). A skipped row's episode is −1."""
    history = History({"observation": ((2,), np.dtype(np.float32))}, 4, rows, near=2, far=6)
    skipped = rng.random((600, 4)) < ending / 2
    last = (rng.random((600, 4)) < ending) | skipped
    episode = 4 * (last.cumsum(0) - last) + np.arange(4)
    obs = np.stack(np.broadcast_arrays(np.where(skipped, -1, episode), np.arange(600)[:, None]), 2)
    for t in range(0, 600, rollout):
        part = slice(t, t + rollout)
        history.add(steps_of(obs[part], last[part], skipped[part], last[t - 1] & (t > 0)))
    return history


def observations_drawn(history, rng, held_out):
    (places,) = history.draw(rng, 1, 4000, held_out)
    pairs = history.read(places)
    return pairs.first["observation"], pairs.second["observation"], pairs.near == 1


@pytest.mark.parametrize(("rows", "rollout"), [(700, 50), (333, 5), (170, 300)])
def test_pairs_are_balanced_within_one_episode_and_held_out_by_episode(rows, rollout):
    rng = np.random.default_rng(0)
    history, episodes = labelled_history(rng, rows, rollout, ending=0.05), []
    for held_out in (False, True):
        a, b, near = observations_drawn(history, rng, held_out)
        apart = a[:, 1] - b[:, 1]
        assert (a[:, 0] == b[:, 0]).all() and a[:, 0].min() >= 0 and near.mean() == 0.5
        assert set(apart[near]) == {-2, -1, 1, 2} and abs(apart[~near]).min() == 7
        assert min(a[:, 1].min(), b[:, 1].min()) >= 600 - rows
        episodes.append(set(a[:, 0]))
    assert not episodes[0] & episodes[1] and len(episodes[0]) > 4 * len(episodes[1])


def test_episodes_that_never_end_still_give_held_out_pairs():
    rng = np.random.default_rng(0)
    history = labelled_history(rng, 600, 100, ending=0)  # in stretches of 240 steps
    train, held = (
        {tuple(x) for x in np.vstack(observations_drawn(history, rng, held_out)[:2])}
        for held_out in (False, True)
    )
    assert train and held and not train & held


def test_rnd_pays_the_squared_error_of_its_predictor():
    settings = {"hidden_sizes": [], "embedding_size": 2}
    steps = steps_of([[[1]], [[2]], [[50]]], last=[[False], [False], [True]])
    for normalize, expected in ((False, [5, 20]), (True, [0.4, 1.6])):
        rnd = make(trainer.RND, normalize=normalize, **settings)
        set_linear(rnd.target, [[1.0], [3.0]])
        set_linear(rnd.predictor, [[2.0], [1.0]])
        assert rnd.bonus(steps)[:2] == pytest.approx(expected)


def test_rnd_tires_of_what_it_has_seen_and_its_target_stands_still():
    rnd = make(trainer.RND, size=8, normalize=False, learning_rate=1e-2)
    everything, target = steps_of(np.eye(8)[:, None]), str(rnd.target.state_dict())
    for _ in range(100):
        rnd.learn(everything.take(np.arange(4)))
    bonus = rnd.bonus(everything)
    assert bonus[4:].min() > 100 * bonus[:4].max() and str(rnd.target.state_dict()) == target


def test_icm_has_the_papers_bonus_and_losses():
    icm = make(trainer.ICM, normalize=False, hidden_sizes=[], embedding_size=1)
    set_linear(icm.embedding, [[2.0]])
    set_linear(icm.forward_model, [[1.0, -1.0, 1.0]])  # φ(s) − 1, or + 1 after action 1
    set_linear(icm.inverse_model, [[0.0, 0.0], [-1.0, 1.0]])  # logits 0 and φ(s′) − φ(s)
    steps = steps_of([[[0]], [[1]]], action=np.array([1, 0]))
    steps = steps._replace(next_obs={"observation": np.array([[1], [2]], np.float32)})
    assert icm.bonus(steps) == pytest.approx([(1 - 2) ** 2 / 2, (1 - 4) ** 2 / 2])
    assert icm.update(steps) == pytest.approx(
        {
            "curiosity/forward_loss": 2.5,
            "curiosity/inverse_loss": -(math.log(sigmoid(2)) + math.log(sigmoid(-2))) / 2,
        }
    )


def test_icms_forward_loss_leaves_the_features_alone():
    icm, steps = make(trainer.ICM, beta=1.0), steps_of([[[1]], [[2]]])
    before = [str(part.state_dict()) for part in (icm.embedding, icm.forward_model)]
    icm.update(steps)
    assert str(icm.embedding.state_dict()) == before[0]
    assert str(icm.forward_model.state_dict()) != before[1]


def test_a_mixed_action_is_coded_as_the_environment_got_it():
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2], start=[5, 0])])
    code = ActionCode(EnvSpec.of(spaces.Discrete(2), actions))
    coded = code(torch.tensor([[0.5, -7.0, 2.0, 0.0]]))
    assert coded.tolist() == [[0.5, -1, 0, 0, 1, 1, 0]]
    assert code.loss(torch.zeros(1, 7), coded).item() == pytest.approx(1.25 / 2 + math.log(6))
