"""`env_index_kwarg` gives runs that are alive at once different numbers."""

import contextlib
import random
import subprocess
import sys
import tempfile

import pytest

import trainer
from support import envs
from support.runs import ROOT, held
from trainer.system.numbering import claimed_numbers


@pytest.fixture(autouse=True)
def _own_claims(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_claims_never_overlap_and_take_the_first_gap():
    rng = random.Random(0)
    alive = {}
    for _ in range(150):
        if alive and rng.random() < 0.45:
            alive.pop(rng.choice(list(alive))).close()
            continue
        count, lowest = rng.randint(1, 6), rng.randint(0, 9)
        taken = {number for numbers in alive for number in numbers}
        claim = contextlib.ExitStack()
        first = claim.enter_context(claimed_numbers("ports", count, lowest))
        free = (n for n in range(lowest, 999) if taken.isdisjoint(range(n, n + count)))
        assert first == next(free)
        alive[range(first, first + count)] = claim
    with claimed_numbers("displays", 50, 0) as first:
        assert first == 0
    for claim in alive.values():
        claim.close()


def test_another_process_holds_its_numbers_until_it_dies():
    code = (
        "from trainer.system.numbering import claimed_numbers\n"
        "with claimed_numbers('ports', 4, 0): input('held\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        with claimed_numbers("ports", 2, 0) as first:
            assert first == 4
        other.kill()
    with claimed_numbers("ports", 2, 0) as first:
        assert first == 0


class Port(envs.Walk):
    def __init__(self, rank):
        super().__init__()
        self.rank = rank


def test_runs_at_once_get_different_numbers_unless_they_ask_not_to(tmp_path):
    def opened(name, **settings):
        settings |= {"env_class": Port, "env_index_kwarg": "rank", "accelerate": False}
        return held(tmp_path / name, **settings)

    def ranks(run: trainer.Run):
        return run._run.cycle.envs.call("rank") + run._run.eval_envs.call("rank")

    with opened("a") as a, opened("b", n_envs=3) as b, opened("c", unique_env_indices=False) as c:
        assert (ranks(a), ranks(b), ranks(c)) == ([0, 1, 2, 3], [4, 5, 6, 7, 8, 9], [0, 1, 2, 3])
    with opened("b", n_envs=3) as b:
        assert ranks(b) == [0, 1, 2, 3, 4, 5]
