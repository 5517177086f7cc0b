"""`init_from`: begin a new run with another's weights."""

from absl import logging

from trainer.run import fit
from trainer.run.agent import Agent
from trainer.run.settings import Settings
from trainer.storage.checkpoints import find_checkpoint


def start_from(agent: Agent, settings: Settings) -> None:
    """Take any weights and normalisers that the settings name. Optimisers start afresh."""
    agent.bonus.begin(settings.init_from)
    if not (other_run := settings.init_from):
        return
    checkpoint = find_checkpoint(other_run, "last", ("policy", "training"))
    differences = fit.policy_differences(agent.algorithm.policy, checkpoint.read("policy"))
    fit.require_fit(differences, f"--init_from={other_run} does not fit")
    training = checkpoint.read("training")
    agent.algorithm_state.load_weights(training["algorithm"])
    agent.normalization.load_statistics(training["normalization"])
    logging.info("Starting from the weights of %s.", checkpoint.path)
