"""PQN's targets, against the recursion of Q(λ)."""

import numpy as np
import pytest
import torch

import trainer
from support.envs import Masked
from support.runs import held, small


def test_targets_bootstrap_from_the_best_legal_action_also_at_a_time_limit(tmp_path):
    algorithm = small("PQN", n_steps=40, gamma=0.9, q_lambda=0.6, learning_rate=0)
    with held(tmp_path, env_class=Masked, algorithm=algorithm, accelerate=False) as run:
        run.train_epoch()
        pqn, ring = run.algorithm, run._run.agent.experience
        samples, _ = pqn.samples(ring, pqn.q_lambda)
        indices = np.arange(ring.end - 80, ring.end)
        following = {name: torch.tensor(x) for name, x in ring.next_obs(indices).items()}
        q = pqn.policy(following).squeeze(2).detach()
        assert not following["action_mask"][range(80), q.argmax(1)].all()  # So the mask matters.
        best = torch.where(following["action_mask"], q, -np.inf).amax(1)
        reward, terminated, truncated = (
            ring.column(name, indices) for name in ("reward", "terminated", "truncated")
        )
        assert terminated.any() and (truncated & ~terminated).any()

        returns = np.zeros(80)
        for row in reversed(range(80)):
            is_last = truncated[row] or row >= 78
            future = best[row] if is_last else 0.6 * returns[row + 2] + 0.4 * best[row]
            returns[row] = reward[row] + 0.9 * (not terminated[row]) * future
        np.testing.assert_allclose(samples.target, returns, rtol=1e-5, atol=1e-6)

        batch = samples.map(torch.tensor)
        taken = pqn.policy(batch.obs)[range(80), batch.action, 0].detach().numpy()
        assert pqn.loss(batch)[0].item() == pytest.approx(np.mean((taken - returns) ** 2) / 2, 1e-4)


def test_each_hidden_layer_is_normalised_before_its_activation(tmp_path):
    with held(tmp_path, algorithm=small("PQN", hidden_sizes=[4, 4])) as run:
        kinds = [type(layer).__name__ for layer in run.algorithm.policy.body]
        assert kinds == ["Linear", "LayerNorm", "ReLU"] * 2
        assert run.algorithm.optimizer.rule == "radam"
    with pytest.raises(trainer.ConfigError, match="needs a hidden layer"):
        held(tmp_path / "none", algorithm=small("PQN", hidden_sizes=[]))
