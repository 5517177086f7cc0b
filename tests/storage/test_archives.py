import numpy as np
import pytest
import torch

from trainer.storage.archives import read_archive, write_archive
from trainer.system.seeds import derive_seed

LEAVES = [
    None,
    True,
    2**100,
    -0.1,
    float("inf"),
    "é",
    b"\0\1",
    np.float32(2),
    np.zeros(()),
    np.zeros((0, 2)),
]
LEAVES += [np.arange(12).reshape(3, 4).T, np.arange(9)[::2] > 3, torch.arange(6.0).view(2, 3).t()]


def generate(rng, depth):
    if not depth or rng.random() < 0.2:
        return LEAVES[rng.integers(len(LEAVES))]
    items = [generate(rng, depth - 1) for _ in range(rng.integers(5))]
    keys = [[0, "0", "array", "a/b", (1, 2), "__nest__"][i] for i in rng.permutation(6)]
    return [items, tuple(items), dict(zip(keys, items, strict=False))][rng.integers(3)]


@pytest.mark.parametrize("seed", range(40))
def test_any_nest_comes_back_the_same(seed, tmp_path):
    nest = generate(np.random.default_rng(seed), 3)
    assert repr(read_archive(tmp_path / "a", write_archive(tmp_path / "a", nest))) == repr(nest)


def test_what_would_need_a_pickle_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match="'levels/0' is a set"):
        write_archive(tmp_path / "a", {"levels": [{1}]})


def test_seeds_never_change_and_do_not_collide():
    assert derive_seed(0) == 0xE220A8397B1DCDAF >> 33  # SplitMix64's first output from state 0
    assert (
        len(
            {
                derive_seed(run, env, episode)
                for run in range(10)
                for env in range(20)
                for episode in range(20)
            }
        )
        == 4000
    )
