"""Pausing the garbage collector."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.system.garbage import collection_paused

# In a process of its own, since a command that ran in this one has frozen objects.
_MANY = """
import gc
from trainer.system.garbage import collection_paused

with collection_paused():
    made = [[] for _ in range(100_000)]
assert gc.get_freeze_count() == 0 and any(x is made for x in gc.get_objects(generation=2))
gc.freeze()
with collection_paused():
    more = [[] for _ in range(300_000)]
assert 100_000 < gc.get_freeze_count() < 300_000
"""


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_after_an_error(was_enabled):
    if not was_enabled:
        gc.disable()
    try:
        with pytest.raises(KeyError), collection_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_many_new_objects_become_old_and_what_is_frozen_stays_so():
    subprocess.run([sys.executable, "-c", _MANY], cwd=Path(__file__).parents[2], check=True)
