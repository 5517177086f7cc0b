"""Settings of the user's, in a module whose annotations are text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

import trainer

if TYPE_CHECKING:
    from decimal import Decimal


class Mine(trainer.PPO):
    widths: Sequence[int] = (8,)
    price: Decimal | None = None

    def __post_init__(self):
        pass


def test_annotations_that_are_text_check_and_convert():
    mine = Mine(None, widths=[1e2], price="unchecked")
    assert repr(mine.widths) == "(100,)" and mine.price == "unchecked"
    with pytest.raises(trainer.ConfigError, match="Mine.widths must be a list"):
        Mine(None, widths=8)
