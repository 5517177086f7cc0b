"""DQN and SAC written with `torch.optim.AdamW` and a scheduler, timed against the shipped ones."""

import argparse
import contextlib
import functools
import statistics
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor, nn, optim

import trainer
from benchmarks.results import table
from benchmarks.workloads import WORKLOADS

_ROWS = ("dqn_cartpole", "sac_pendulum", "sac_hopper")


def _with_a_scheduler(
    parameters: Iterable[Tensor], rate: float
) -> tuple[optim.Optimizer, optim.lr_scheduler.LRScheduler]:
    optimizer = optim.AdamW(parameters, rate)
    return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)


class TorchDQN(trainer.DQN):
    """DQN's loss, with the usual five lines of torch after it."""

    def build(self) -> None:
        self.policy = self.make_policy("q")
        self.target = trainer.Target(self.policy)
        self.adamw, self.scheduler = _with_a_scheduler(self.policy.parameters(), self.learning_rate)

    def update(self, batch: trainer.Batch) -> trainer.Metrics:
        loss, metrics = self.loss(batch)
        self.adamw.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), 10.0)
        self.adamw.step()
        self.scheduler.step()
        return metrics


class TorchSAC(trainer.SAC):
    """SAC's losses, with an AdamW for the critics, the actor and α, and schedulers for two."""

    def build(self) -> None:
        self.policy = self.make_policy("soft")
        actions, sizes = self.policy.head.packed, self.critic_sizes
        self.critic = trainer.QFunctions(self.critic_features(), actions, 2, sizes, self.activation)
        self.critic_target = trainer.Target(self.critic)
        rate = self.learning_rate
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.critic_adamw, self.critic_scheduler = _with_a_scheduler(self.critic.parameters(), rate)
        self.actor_adamw, self.actor_scheduler = _with_a_scheduler(self.policy.parameters(), rate)
        self.alpha_adamw = optim.AdamW([self.log_alpha], rate, weight_decay=0)

    def update(self, batch: trainer.Batch, with_actor: bool) -> trainer.Metrics:
        alpha = self.log_alpha.detach().exp()
        critic_loss, metrics = self.critic_loss(batch, alpha)
        self.critic_adamw.zero_grad()
        critic_loss.backward()
        self.critic_adamw.step()
        self.critic_target.follow(self.tau)

        actor_loss, entropy = self.actor_loss(batch, alpha)
        self.actor_adamw.zero_grad()
        actor_loss.backward()
        self.actor_adamw.step()

        self.alpha_adamw.zero_grad()
        (self.log_alpha * (entropy.detach() + self.spec.action_size)).backward()
        self.alpha_adamw.step()
        self.critic_scheduler.step()
        self.actor_scheduler.step()
        return metrics | {"loss/actor": actor_loss, "diagnostics/entropy": entropy}


def measure(name: str, turns: int) -> list[str]:
    """Both sides train in this process, an epoch each in turn. The first two are not timed."""
    workload = WORKLOADS[name]
    sides = {"DQN": (trainer.DQN, TorchDQN), "SAC": (trainer.SAC, TorchSAC)}[workload.algorithm]
    with contextlib.ExitStack() as stack:
        runs = []
        for algorithm in sides:
            settings = {"hidden_sizes": workload.hidden_sizes, **workload.settings}
            run = trainer.Run(
                stack.enter_context(tempfile.TemporaryDirectory()),
                env_name=workload.env,
                algorithm=functools.partial(algorithm, **settings),
                n_envs=workload.n_envs,
                steps_per_epoch=workload.epoch,
                total_steps=10**9,
                eval_every=0,
                checkpoint_every=10**9,
                device="cpu",
            )
            runs.append(stack.enter_context(run))
        rates = [[run.train_epoch()["timing/fps"] for run in runs] for _ in range(turns + 2)][2:]
        how = runs[1].algorithm.captured[0].summary().partition(": ")[2]
    ours, torchs = (statistics.median(side) for side in zip(*rates, strict=True))
    ratio = statistics.median(second / first for first, second in rates)
    return [name, f"{ours:,.0f}", f"{torchs:,.0f}", f"{ratio:.2f}", how]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(_ROWS)}; by default all")
    parser.add_argument("--turns", type=int, default=11)
    options = parser.parse_args()
    rows = [measure(name, options.turns) for name in options.workloads or _ROWS]
    print(table(["workload", "trainer.Optimizer", "torch.optim", "ratio", "its update is"], rows))


if __name__ == "__main__":
    main()
