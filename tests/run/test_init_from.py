"""`init_from` and `init_parts`: what a new run takes from another, and what it leaves."""

import functools

import pytest
import torch
from torch import nn

import trainer
from support.runs import held, small, weights_of
from trainer.storage.checkpoints import find_checkpoint

NORMALIZED = {"normalize_observations": True, "normalize_rewards": True, "accelerate": False}


def encoder(space):
    return nn.Linear(space.shape[0], 5)


def trained(folder, **settings):
    with held(folder, n_epochs=1, **NORMALIZED | settings) as run:
        run.train()
    return run


def untrained(folder, **settings):
    with held(folder, seed=1, **NORMALIZED | settings) as run:
        return run


def equal_weights(run, other):
    """The names of the weights that the two have in common, and that are equal."""
    own, theirs = weights_of(run), weights_of(other)
    return {name for name in own.keys() & theirs.keys() if torch.equal(own[name], theirs[name])}


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_weights_and_normalisers_come_along_and_optimisers_start_afresh(name, tmp_path):
    source = trained(tmp_path / "source", algorithm=small(name))
    fresh = untrained(tmp_path / "fresh", algorithm=small(name))
    run = untrained(tmp_path / "new", algorithm=small(name), init_from=tmp_path / "source")
    of_optimizers = {name for name in weights_of(run) if "optimizer." in name}
    assert equal_weights(run, source) == set(weights_of(run)) - of_optimizers
    assert equal_weights(run, fresh) >= of_optimizers != set()
    ask = "value" if name == "PPO" else "q_values"  # which undo the scaling of rewards
    expected = getattr(source.policy, ask)([1, 2, 3])
    assert getattr(run.policy, ask)([1, 2, 3]) == pytest.approx(expected)


def test_the_counters_start_afresh_and_a_resumed_run_keeps_its_own_weights(tmp_path):
    trained(tmp_path / "source")
    with held(tmp_path / "new", init_from=tmp_path / "source", **NORMALIZED) as run:
        assert run.train_epoch()["env_steps"] == 64
    with held(tmp_path / "new", init_from=tmp_path / "source", **NORMALIZED) as again:
        assert equal_weights(again, run) == set(weights_of(run))


def test_a_policy_of_another_shape_is_refused_before_anything_is_written(tmp_path):
    trained(tmp_path / "source")
    narrow = small("PPO", hidden_sizes=[8])
    with pytest.raises(trainer.ConfigError, match=r"here, the policy's hidden_sizes is \(8,\)"):
        untrained(tmp_path / "new", algorithm=narrow, init_from=tmp_path / "source")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("part", "marks"),
    [
        ("encoder", (".features.", ".normalizer.")),
        ("body", ("policy.body.",)),
        ("head", ("policy.head.",)),
        ("critic", ("critic.body.", "critic.output.")),
    ],
)
def test_a_part_is_taken_and_nothing_else(part, marks, tmp_path):
    algorithm = small("PPO", encoder=encoder)
    source = trained(tmp_path / "source", algorithm=algorithm)
    fresh = untrained(tmp_path / "fresh", algorithm=algorithm)
    start = {"init_from": tmp_path / "source", "init_parts": [part]}
    run = untrained(tmp_path / "new", algorithm=algorithm, **start)
    taken = {name for name in weights_of(run) if any(mark in name for mark in marks)}
    assert taken and equal_weights(run, source) == taken
    assert equal_weights(run, fresh) == set(weights_of(run)) - taken


def test_an_encoder_goes_to_another_algorithm_with_other_actions(tmp_path):
    source = trained(tmp_path / "source", algorithm=small("PPO", encoder=encoder))
    settings = {"algorithm": small("TD3", encoder=encoder, hidden_sizes=[9])}
    settings |= {"env_kwargs": {"discrete": False}, "init_from": tmp_path / "source"}
    td3 = untrained(tmp_path / "new", init_parts=["encoder"], **settings).algorithm
    for network in (td3.policy, td3.critic, td3.actor_target.network, td3.critic_target.network):
        expected = source.algorithm.policy.features.encoder.weight
        assert torch.equal(network.features.encoder.weight, expected)
    with pytest.raises(trainer.ConfigError, match="The head of .* does not fit: here, actions are"):
        untrained(tmp_path / "other", init_parts=["encoder", "head"], **settings)


def test_a_bonus_is_taken_only_if_it_is_named(tmp_path):
    settings = {"curiosity": functools.partial(trainer.RND, warmup_steps=0)}
    trained(tmp_path / "source", **settings)
    choices = {"all": None, "bonus": ["curiosity"], "head": ["head"]}
    for name, parts in choices.items():
        untrained(tmp_path / name, init_from=tmp_path / "source", init_parts=parts, **settings)

    def fixed_network(name):
        weights = find_checkpoint(tmp_path / name, "last", ()).read("curiosity")["state"]["modules"]
        return next(x for key, x in weights.items() if "target" in key and key.endswith("weight"))

    is_taken = {n: torch.equal(fixed_network(n), fixed_network("source")) for n in choices}
    assert is_taken == {"all": True, "bonus": True, "head": False}


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"init_parts": ["encodr"]}, "'encoder' or 'body' or 'head' or 'critic' or 'curiosity'"),
        ({"init_parts": []}, "is empty"),
        ({"init_parts": ["head"], "init_from": None}, "needs a run to take them from"),
        ({"init_parts": ["curiosity"]}, "this run has no bonus"),
        ({"init_parts": ["curiosity"], "curiosity": "RND"}, "there is a bonus, and there none"),
        ({"init_parts": ["critic"], "algorithm": small("DQN")}, "DQN has none"),
        ({"init_parts": ["critic"], "algorithm": small("SAC")}, "The critic of .* does not fit"),
        ({"init_parts": ["encoder"], "wrappers": [trainer.FrameStack]}, "observations are"),
    ],
)
def test_parts_that_cannot_be_taken(settings, says, tmp_path):
    untrained(tmp_path / "source")
    with pytest.raises(trainer.ConfigError, match=says):
        untrained(tmp_path / "new", **{"init_from": tmp_path / "source"} | settings)


def test_an_encoder_without_weights_is_not_silently_nothing(tmp_path):
    untrained(tmp_path / "source", normalize_observations=False)
    start = {"init_from": tmp_path / "source", "init_parts": ["encoder"]}
    with pytest.raises(trainer.ConfigError, match="takes nothing.*'body'"):
        untrained(tmp_path / "new", normalize_observations=False, **start)
