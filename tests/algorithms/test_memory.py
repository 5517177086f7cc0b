"""Memory in PQN, and with sequences from replay."""

import pytest
import torch

import trainer
from support.envs import UNIT, Recall
from support.runs import held, small, train
from trainer.algorithms.core.algorithm import Setup
from trainer.algorithms.core.clock import Clock
from trainer.envs.spec import EnvSpec

MEMORY = {"recurrent": True, "recurrent_size": 16, "sequence_length": 8}


@pytest.mark.parametrize(
    ("name", "discrete", "memory"),
    [("SAC", False, MEMORY), ("SAC", True, MEMORY), ("SAC", True, {}), ("PQN", True, MEMORY)],
)
def test_a_cue_is_remembered_only_with_memory(name, discrete, memory, tmp_path, caplog):
    own = {"ent_coef": 0.02, "buffer_size": 4000, "gradient_steps": 4} if name == "SAC" else {}
    algorithm = small(name, learning_rate=1e-2, batch_size=64, gamma=0.5, **memory, **own)
    settings = {"env_class": Recall, "env_kwargs": {"discrete": discrete}, "n_envs": 8}
    settings |= {"steps_per_epoch": 8000, "n_epochs": 1, "eval_episodes": 40}
    score = train(tmp_path, algorithm=algorithm, **settings).metrics["eval/episode_return"]
    assert (score == 1 if memory else score < 0.5) and "eager" not in caplog.text
    if memory:  # The critics of a loaded policy see its memory too.
        policy = trainer.load_policy(tmp_path)
        for sign in (-1, 1):
            policy.reset()
            policy.act([sign, 0]), policy.act([0, 0])
            value = policy.q_values([0, 0], 1 if discrete else [0.9])
            assert sign * value > 0.5


@pytest.mark.parametrize("learning_starts", [0, 1000], ids=["the policy acts", "random actions"])
def test_unchanged_weights_give_the_stored_states_along_every_window(learning_starts, tmp_path):
    algorithm = small("SAC", **MEMORY, learning_rate=0, learning_starts=learning_starts)
    with held(tmp_path, algorithm=algorithm, eval_every=0, accelerate=False) as run:
        run.train()
        sac = run.algorithm
        drawn = sac.replay.sample(run._run.agent.experience, 800)
    leaves = ({k: torch.tensor(x) for k, x in obs.items()} for obs in (drawn.obs, drawn.next_obs))
    stored = drawn._replace(obs=next(leaves), next_obs=next(leaves))
    fresh, is_real = sac.policy.with_fresh_memory(stored, 8), drawn.weight == 1
    begins = (stored.obs["memory"] == 0).all(1)
    assert 0.05 < begins.float().mean() < 0.25 and 0.8 < is_real.mean() < 1
    for new, old in ((fresh.obs, stored.obs), (fresh.next_obs, stored.next_obs)):
        torch.testing.assert_close(new["memory"][is_real], old["memory"][is_real])


def test_only_the_critics_train_the_memory(tmp_path):
    with held(tmp_path, algorithm=small("SAC", **MEMORY)) as run:
        sac = run.algorithm
        memory = set(sac.policy.memory.parameters())
        assert memory <= set(sac.critic_optimizer.trained)
        assert not memory & set(sac.actor_optimizer.trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": trainer.Prioritized}, "takes no sampler"),
        ({"return_steps": 2}, "no return_steps above 1"),
        ({"batch_size": 20}, "that sequence_length divides"),
    ],
)
def test_what_memory_cannot_go_with_is_refused(options, message, tmp_path):
    with pytest.raises(trainer.ConfigError, match=message):
        train(tmp_path, algorithm=small("SAC", **MEMORY, **options))


@pytest.mark.parametrize("kind", [trainer.SAC, trainer.CQL], ids=["online", "offline"])
def test_a_dataset_is_refused(kind):
    spec = EnvSpec.of(Recall.observation_space, UNIT)
    algorithm = kind(Setup(spec, clock=Clock(offline=kind.offline)), hidden_sizes=[4], **MEMORY)
    with pytest.raises(trainer.ConfigError, match="a dataset holds no memory"):
        algorithm.make_experience(dataset_rows=100)
