"""Reading --seeds and --grid, and naming folders."""

import random
import re

import pytest

from trainer import ConfigError
from trainer.config.statements import GinReference, Macro, as_text
from trainer.experiments.sweep import grid


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("0,1,2", [0, 1, 2]),
        ("7", [7]),
        ("3-5, 9", [3, 4, 5, 9]),
        ("[1, 2]", [1, 2]),
        ("1 2,", [1, 2]),
    ],
)
def test_seeds(text, seeds):
    assert grid.read_seeds(text) == seeds


@pytest.mark.parametrize("text", ["", "a", "-1", "1.5", "5-3", "1,,2", "1,1", "0-99999999999", "²"])
def test_bad_seeds(text):
    with pytest.raises(ConfigError, match="--seeds"):
        grid.read_seeds(text)


@pytest.mark.parametrize(
    ("texts", "says"),
    [
        (["PPO.gamma=0.9"], "a list of its values"),
        (["PPO.gamma=[]"], "a list of its values"),
        (["PPO.gamma=0.9,0.99"], "cannot read"),
        (["a.b=[1]\nc.d=[2]"], "one setting"),
        (["PPO.hidden_sizes=[64,64]"], "64 twice"),
        (["a.b=[1]", "a.b=[2]"], "given twice"),
        (["train_rl.seed=[1,2]"], "cannot vary"),
        ([f"a.b{n}=[0,1,2,3,4,5,6,7,8,9]" for n in range(30)], "the most is 10,000"),
    ],
)
def test_bad_grids(texts, says):
    with pytest.raises(ConfigError, match=says):
        grid.points_of(grid.read_axes(texts), 1)


def test_the_last_axis_changes_fastest():
    points = grid.points_of(grid.read_axes(["A.x=[1,2]", "s/B.y=[@C, 'd']"]), 1)
    assert [point.label(3) for point in points] == [
        f"x={x},y={y},seed=3" for x in (1, 2) for y in "Cd"
    ]


def test_any_value_survives_as_text_and_gives_a_safe_name():
    rng = random.Random(0)

    def value(depth=0):
        kind = rng.randrange(8 if depth < 3 else 5)
        items = [value(depth + 1) for _ in range(rng.randrange(4) * (kind > 4))]
        text = "".join(rng.choices("../\\\0\n'\" $*é:<>|,=a", k=rng.randrange(300)))
        simple = [text, rng.uniform(-9, 9), None, GinReference("s/C", bool(depth % 2)), Macro("m")]
        return [*simple, items, tuple(items), dict(enumerate(items))][kind]

    for _ in range(100):
        values = [value() for _ in range(6)]
        axes = grid.read_axes([f"s{n}/A.x = [{as_text(v)}]" for n, v in enumerate(values)])
        assert [axis[0].value for axis in axes] == values
        label = grid.points_of(axes, 1)[0].label(10**17)
        assert re.fullmatch(r"\w[\w.,=+-]{,200}", label, re.ASCII) and ".." not in label
