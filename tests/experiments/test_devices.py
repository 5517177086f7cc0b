"""The GPUs that a job asks a cluster for. Ray is a mock here."""

from pathlib import Path
from unittest import mock

import pytest

from trainer.config.statements import Statements
from trainer.experiments.cluster.pool import ClusterPool
from trainer.experiments.jobs.job import REFUSED, Job


def started(device, gpus, limit=None):
    ray = mock.MagicMock()
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 2, "GPU": gpus}}]
    ray.wait.return_value = [], []
    statements = Statements()
    statements.add_text(f"A = '{device}'\nB = %A\ntrain_rl.device = %B", "--config")
    pool = ClusterPool(ray, limit)
    pool.start(Job("job", "rehearse", statements, Path()))
    return pool.wait(0), ray.remote.return_value.options


@pytest.mark.parametrize(
    ("device", "gpus", "limit", "asked"),
    [("cuda", 1, None, 1), ("cuda", 0, 2, 1), ("cpu", 0, None, 0)],
)
def test_a_device_from_a_macro_is_reserved(device, gpus, limit, asked):
    ended, options = started(device, gpus, limit)
    assert ended == [] and options.call_args.kwargs["num_gpus"] == asked


@pytest.mark.parametrize(("device", "gpus", "says"), [("cuda:1", 2, "only"), ("cuda", 0, "no GPU")])
def test_a_device_that_cannot_be_had_is_refused(device, gpus, says):
    ((_, outcome),), options = started(device, gpus)
    assert outcome.status == REFUSED and says in outcome.message and not options.called
