"""Rules at the edges of their arguments: no axes, no elements, odd layouts and other types."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trainer.accelerate.recording import Recording
from trainer.accelerate.replay import compiled_replay

# Each takes x, of shape [3, 4, 5], and i, of four indices below 3.
CASES = {
    "no_axes": lambda x, i: [
        x[0, 0, 0].gather(0, i[0] * 0),
        x[0, 0, 0].index_select(0, i[:1] * 0),
        x[0, 0, 0].scatter_add(0, i[0] * 0, x[1, 1, 1]),
        x[0, 0, 0].cumsum(0),
        x[0, 0, 0].flip(0),
        x.index_select(1, i[0]),
        x[0, 0].index_add(0, i[0], x[1, 1, :1]),
        x[0, 0].index_copy(0, i[0], x[1, 1, 1]),
    ],
    "no_elements": lambda x, i: [
        x[i[:0]],
        x.index_add(0, i[:0], x[:0]),
        x.scatter(0, i[:0], x),
        x.index_put((i[:0],), x[0]),
        x[:0].cumsum(0).roll(1, 0).repeat(2, 1, 1),
        F.pad(x[:0], (1, 1)),
        x + 1,
    ],
    "one_element": lambda x, i: [x[:1][i * 0], x[:, :1].index_add(1, i * 0, x), x[:1].cumsum(0)],
    "broadcast_source": lambda x, i: [
        x[:1].expand(3, 4, 5)[i],
        x[:1].expand(3, 4, 5).index_add(1, i, x),
        torch.ones(3)[i],
        x[:1].expand(3, 4, 5).flip(0, 2),
    ],
    "broadcast_index": lambda x, i: [
        x.gather(2, i[:, None].expand(3, 4, 20)),
        x.scatter_add(2, i[:, None].expand(3, 4, 5), x),
        x.scatter(0, i[:1].expand(3, 4, 5), x),
    ],
    "broadcast_values": lambda x, i: [
        x.index_put((i,), x[:1, :1], accumulate=True),
        x.index_put((i, i), x[0, :1, :1]),
        x.index_fill(-1, i, x[0, 0, 0]),
    ],
    "narrow_index": lambda x, i: [x[i.int()], x.index_select(-1, i.int()), x[:, i.int() - 3]],
    "known_index": lambda x, i: [x[[2, -1, 0]], x[:, [1, 1], [0, -2]], x[torch.arange(3), 1]],
    "masks": lambda x, i: [
        x.index_put((x > 0,), x[0, 0, 0]),
        x.index_put((x[:, :, 0] > 0,), x[0, 0, 0], accumulate=True),
        torch.ops.aten.index_put(x, [None, i > 0], x[0, 0, 0]),
        x.index_put((i[:3] >= 0,), x[0]),
    ],
    "overlapping_copy": lambda x, i: [x[1:].copy_(x[:2].clone()), x.index_add_(1, i, x.clone())],
    "swap": lambda x, i: [x.index_put_((torch.tensor([0, 1]),), x[[1, 0]]), x[0].mul_(x[1])],
    "layouts": lambda x, i: [
        x.mT.flip(-1, 0),
        x.mT.roll((7, -1), (-1, 0)),
        x.mT.repeat(2, 1, 2, 3),
        x.mT.cumsum(-1),
        x.mT.tril(-1),
        F.pad(x.permute(2, 0, 1), (2, -1, -1, 0, 1, 1)),
        x.mT.index_add(2, i, x.mT),
    ],
    "whole_numbers": lambda x, i: [x**2, x**0, x % 3, x // 2, x.fmod(2), x.round(), x.isinf()],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int16, torch.uint8], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_rule_equals_torch(name, dtype):
    torch.manual_seed(0)
    x, i = torch.ones(3, 4, 5, dtype=dtype), torch.zeros(4, dtype=torch.long)
    recording = Recording(lambda: CASES[name](x, i))
    recording.rewind()
    replay = compiled_replay(recording, 1)
    i.random_(3)
    copy = x.copy_(torch.randint(-6, 7, x.shape)).clone()
    for found, expected in zip([*replay(), x], [*CASES[name](copy, i), copy], strict=True):
        np.testing.assert_array_equal(found, expected)
        assert np.shape(found) == expected.shape


def test_bools_are_selected_and_accumulated():
    flags, i = torch.tensor([True, False, False, True]), torch.tensor([1, 1, 0])

    def fn():
        return [flags[i], flags.index_put((i,), flags[:3], True), flags.index_fill(0, i, False)]

    assert all(map(np.array_equal, compiled_replay(Recording(fn), 1)(), fn()))
