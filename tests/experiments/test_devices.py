"""The GPUs that a job asks a cluster for. Ray is a mock here."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from trainer.config.statements import Statements
from trainer.experiments.cluster import host
from trainer.experiments.cluster.pool import ClusterPool
from trainer.experiments.jobs import local_pool
from trainer.experiments.jobs.job import REFUSED, Job


def started(device, gpus, limit=None, prefers_gpu=False):
    ray = mock.MagicMock()
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 2, "GPU": gpus}}]
    ray.wait.return_value = [], []
    statements = Statements()
    statements.add_text(f"A = '{device}'\nB = %A\ntrain_rl.device = %B", "--config")
    pool = ClusterPool(ray, limit)
    pool.start(Job("job", "rehearse", statements, Path(), prefers_gpu=prefers_gpu))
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


@pytest.mark.parametrize(
    ("prefers_gpu", "gpus", "asked"), [(True, 2, 1), (True, 0, 0), (False, 2, 0)]
)
def test_auto_reserves_a_gpu_where_it_would_take_one(prefers_gpu, gpus, asked):
    ended, options = started("auto", gpus, prefers_gpu=prefers_gpu)
    assert ended == [] and options.call_args.kwargs["num_gpus"] == asked


@pytest.mark.parametrize(("reserved", "visible"), [([], ""), ([1], "1")])
def test_a_host_that_reserves_no_gpu_sees_none(reserved, visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setitem(sys.modules, "ray", mock.Mock(get_gpu_ids=lambda: reserved))
    monkeypatch.setattr(host, "LocalPool", mock.Mock())
    host.Host()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_local_jobs_that_run_at_once_get_different_slots(monkeypatch):
    monkeypatch.setattr(local_pool.processes, "start", mock.Mock())
    pool, sent = local_pool.LocalPool(), []
    monkeypatch.setattr(pool, "_exchange", lambda request=None, seconds=0: sent.append(request))
    for name in "abc":
        pool.start(Job(name, "train", Statements(), Path()))
    pool._ended.append(("b", None))
    pool.wait(0)
    pool.start(Job("d", "train", Statements(), Path()))
    assert [job.slot for job in sent if job] == [0, 1, 2, 1]
