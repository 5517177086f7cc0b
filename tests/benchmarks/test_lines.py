"""The count of code lines, and the trace that says which are on the path."""

from benchmarks import lines

SOURCE = '''"""A docstring
of two lines."""

import os  # 1


# A comment.
@decorated
def used():  # 3
    """Its docstring."""
    return """a string
    of two lines"""


class Unused:
    setting = 1

    def method(self):
        pass  # 9


class Plain:
    field: int  # 11
'''


def test_only_code_counts_and_only_what_ran():
    assert lines.code_lines(SOURCE) == 11
    assert lines.code_lines(SOURCE, ran=[8]) == 7
    assert lines.code_lines(SOURCE, ran=[18]) == 7
    assert lines.code_lines(SOURCE, ran=[]) == 3


def test_the_path_leads_from_the_flags_to_the_optimiser():
    ran = lines.trace("PPO")
    learning = {
        f"trainer/{x}.py" for x in ("algorithms/ppo", "experience/returns", "networks/optimizer")
    }
    assert learning <= set(ran["cycle"]) < set(ran["path"])
    assert "rl_trainer.py" in ran["path"].keys() - ran["cycle"].keys()
    assert not [name for name in ran["path"] if "sac" in name or "accelerate" in name]
    ppo = "trainer/algorithms/ppo.py"
    assert lines.by_part({ppo: ran["path"][ppo]})["Total"] == lines.code_lines(
        (lines.ROOT / ppo).read_text("utf-8")
    )
