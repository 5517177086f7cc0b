"""Follow a run's symptoms from epoch to epoch, and give each piece of advice once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.advice.rules import RULES, Finding, Rule
from trainer.advice.symptoms import Symptoms


class Advice(NamedTuple):
    """A finding, under its rule's name."""

    name: str
    finding: Finding

    @property
    def text(self) -> str:
        """A line that says what is wrong, and then each gin line, indented."""
        verb = "Start a new run with" if self.finding.needs_new_run else "Set"
        return "\n    ".join([f"{self.finding.problem} {verb}:", *self.finding.lines])


class Adviser:
    """Judges a run's symptoms, at its start and after each epoch.

    All that it remembers is in `memory`, which is plain data that the run's checkpoints keep.
    """

    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory = memory
        self._given: dict[str, list[str]] = memory.setdefault("given", {})  # lines, by name
        self._since: dict[str, int] = memory.setdefault("since", {})  # the step, by judge

    def consider(self, symptoms: Symptoms, rules: Sequence[Rule] = RULES) -> list[Advice]:
        """The advice that is new."""
        # The step from which these symptoms count. A run that was stored without any memory
        # begins here, so that what must hold from the start never does.
        began = self._memory.get("steps", symptoms.steps)
        self._memory["steps"] = symptoms.steps
        is_an_epoch = symptoms.steps > began
        found = []
        for rule in rules:
            if rule.name in self._given or (rule.patience and not is_an_epoch):
                continue
            finding = rule.judge(symptoms)
            if is_an_epoch:
                self._follow(rule, finding, began)
            if finding and self._is_sure(rule, symptoms) and (new := self._new_part_of(finding)):
                self._given[rule.name] = new.lines
                found.append(Advice(rule.name, new))
        return found

    def at_first_sight(self, symptoms: Symptoms) -> list[Advice]:
        """The advice that needs no patience, for the symptoms of a run's first few steps."""
        self._memory["steps"] = 0
        return self.consider(symptoms, [rule for rule in RULES if not rule.patience])

    def _follow(self, rule: Rule, finding: Finding | None, began: int) -> None:
        if finding:
            self._since.setdefault(rule.judge.__name__, began)
        else:
            self._since.pop(rule.judge.__name__, None)

    def _is_sure(self, rule: Rule, symptoms: Symptoms) -> bool:
        since = self._since.get(rule.judge.__name__, symptoms.steps)
        if rule.from_start and since > 0:
            return False
        return not rule.patience or symptoms.steps - since >= rule.patience(symptoms)

    def _new_part_of(self, finding: Finding) -> Finding | None:
        """The finding without the lines that were advised before, unless that leaves none."""
        advised = {line for lines in self._given.values() for line in lines}
        lines = [line for line in finding.lines if line not in advised]
        return finding._replace(lines=lines) if lines else None
