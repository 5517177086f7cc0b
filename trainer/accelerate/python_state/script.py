"""The few lines of generated Python that stand for a function's own in each replay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainer.accelerate.python_state.identities import Identities
from trainer.accelerate.python_state.values import is_plain, same


class Guard(NamedTuple):
    """A condition under which the function would do what was recorded."""

    condition: str
    subject: str  # what has changed, if it fails


class Script:
    """Guards, which only read, and then actions, which have the function's effects in Python.

    The compiled script returns the number of the first guard that fails, having changed nothing.
    Otherwise it runs the actions, if it is told to, and returns a tuple of numbers.
    """

    def __init__(self) -> None:
        self.identities = Identities()  # guards too, which come before the others
        self.guards: list[Guard] = []
        self.actions: list[str] = []
        self._objects: dict[str, Any] = {"same": same}
        self._names: dict[int, str] = {}
        self._variables = 0

    def constant(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or type(value) is bool:
            return repr(value)
        name = self._names.setdefault(id(value), f"k{len(self._names)}")
        self._objects[name] = value
        return name

    def new_variable(self) -> str:
        """A name that the script has not used yet."""
        self._variables += 1
        return f"v{self._variables}"

    @property
    def follows_numbers(self) -> bool:
        """Whether it reads a number that is known to change, such as a counter."""
        return self._variables > 0

    def require(self, condition: str, subject: str) -> None:
        """Add a guard."""
        self.guards.append(Guard(condition, subject))

    def require_same(self, expression: str, value: Any, subject: str) -> None:
        """Add a guard that an expression still gives this value."""
        name = self.constant(value)
        condition = f"{expression} is {name}"
        if is_plain(value) and value is not None and type(value) is not bool:
            condition += f" or same({expression}, {name})"
        self.require(condition, subject)

    def act(self, statement: str) -> None:
        """Add an action."""
        self.actions.append(statement)

    def subjects(self) -> list[str]:
        """All that is guarded, each once."""
        subjects = [row.subject for row in self.identities.rows]
        subjects += [guard.subject.rstrip(",") for guard in self.guards]
        return list(dict.fromkeys(subjects))

    def subject_of(self, failure: int) -> str:
        """What has changed, by the number that the compiled script has just returned."""
        return self.identities.failed if failure < 0 else self.guards[failure].subject

    def compile(self, returned: Sequence[str]) -> Callable[[bool], int | tuple[Any, ...]]:
        """The script as a function, which returns the variables in `returned`."""
        hold = self.constant(self.identities.compile())
        lines = ["def script(act):", "    try:", f"        if not {hold}(): return -1"]
        for number, guard in enumerate(self.guards):  # on line number + 4
            lines.append(f"        if not ({guard.condition}): return {number}")
        lines += [
            "    except Exception as error:",
            "        return error.__traceback__.tb_lineno - 4",
            "    if not act: return ()",
            *(f"    {action}" for action in self.actions),
            f"    return ({''.join(f'{name}, ' for name in returned)})",
        ]
        made: dict[str, Any] = {}
        exec(compile("\n".join(lines), "<replay>", "exec"), self._objects, made)
        return made["script"]
