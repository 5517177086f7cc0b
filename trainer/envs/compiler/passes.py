"""From environments to LLVM: passes over their code, until one learns nothing new."""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

from trainer.envs.compiler import library, runtime
from trainer.envs.compiler.constants import (
    Constants,
    Read,
    Twins,
    fingerprint,
    is_atom,
    own_attribute,
    own_attributes,
)
from trainer.envs.compiler.episodes import Episodes
from trainer.envs.compiler.facts import Facts
from trainer.envs.compiler.garbage import Collector
from trainer.envs.compiler.obstacles import Obstacle, Reported
from trainer.envs.compiler.translator import calls, operators
from trainer.envs.compiler.translator.context import Context, DeadEnd, Frame, Translation
from trainer.envs.compiler.types import Heap, Layout, known, leaves_of
from trainer.envs.layers import Layers

_MAX_PASSES = 100


class Blocked(Exception):
    """The obstacles that passes found."""

    def __init__(self, obstacles: Sequence[Obstacle]) -> None:
        # One for each line, and those that only follow from others if there is nothing else.
        named = [x for x in obstacles if not isinstance(x, Reported)] or obstacles[:1]
        first = {x.location or x.problem: x for x in reversed(named)}
        self.obstacles = sorted(first.values(), key=lambda x: x.location or ("", 0))


@dataclasses.dataclass
class Module:
    """The LLVM of an environment, with all that is needed to lay out its memory."""

    text: str
    facts: Facts
    found: Translation
    twins: list[Twins]  # for each environment
    reset_obstacles: list[Obstacle]  # If there are any, reset stays in Python.

    @property
    def subject(self) -> str:
        """What is compiled."""
        return "step" if self.reset_obstacles else "step and reset"

    @property
    def notes(self) -> list[str]:
        """What the user should know."""
        notes = [f"reset stays in Python, because of {found}" for found in self.reset_obstacles]
        silenced = self.found.silenced
        return notes + [f"{place}: compiled code prints and logs nothing." for place in silenced]


def translate(envs: Sequence[Episodes], earlier: Module | None = None) -> Module:
    """Compile environments that have been reset. What was learnt of them `earlier` is kept."""
    library.load()
    if earlier:
        earlier.facts.forget_constants()
        if earlier.reset_obstacles:
            return _settled(envs, earlier.facts, earlier.reset_obstacles)
    facts = earlier.facts if earlier else Facts()
    try:
        return _settled(envs, facts, [])
    except Blocked as blocked:
        step_only = Facts()
        step_only.varying = facts.varying | {
            (type(owner), key[1]) for key, (owner, _) in facts.fields.items()
        }
        return _settled(envs, step_only, blocked.obstacles)


def _settled(envs: Sequence[Episodes], facts: Facts, reset_obstacles: list[Obstacle]) -> Module:
    # Reset comes first, since it shows most of the state, which often saves a pass.
    entries = ["step"] if reset_obstacles else ["reset", "step"]
    obstacles: list[Obstacle] = []
    for name in Episodes.COUNTS:
        facts.add_field(envs[0], name, None)
    for _ in range(_MAX_PASSES):
        facts.has_widened = False
        found = Translation(Constants([envs[0]], facts.heap_classes), obstacles=obstacles)
        functions = [_entry(envs[0], name, facts, found) for name in entries]
        twins = _learn_from_objects(envs, facts, found)
        if facts.is_void:
            facts.forget_types()
            obstacles = []
        elif not facts.has_widened:
            break
    else:
        obstacles.append(Obstacle("the types of the state do not settle", "Keep it simpler."))
    obstacles += _texts_in_state(facts.state, found)
    if obstacles:
        raise Blocked(obstacles)
    functions += Collector(facts.state, found.declarations).functions
    functions += runtime.shared_functions(found.declarations, "reset" in entries)
    text = "\n\n".join([*sorted(found.declarations.values()), *functions])
    return Module(text, facts, found, twins, reset_obstacles)


def _entry(env: Episodes, name: str, facts: Facts, found: Translation) -> str:
    """One pass over `step` or `reset`."""
    ctx = Context(facts, found)
    method = getattr(Episodes, name)
    with ctx.inside(Frame(method, (), None, is_ours=True)):
        try:
            has_ended = operators.truth(ctx, calls.call(ctx, known(method), [known(env)]))
            ctx.finish(ctx.code.select(has_ended, runtime.ENDED, runtime.GOES_ON))
        except Obstacle as obstacle:
            ctx.report(obstacle)
        except DeadEnd:
            pass
    return ctx.code.text(f"internal i64 @own.{name}({runtime.ENTRY})")


def _learn_from_objects(envs: Sequence[Episodes], facts: Facts, found: Translation) -> list[Twins]:
    """Widen the facts to what the environments hold now. Returns each one's twins."""
    constants = found.constants
    for key, (owner, _) in list(facts.fields.items()):
        if type(owner) in facts.heap_classes or not constants.has(owner):
            del facts.fields[key]
            facts.is_void |= key in facts.state.fields
    all_twins = [constants.twins]
    try:
        _watch_aliases(envs[0], facts, constants)
        facts.observe(constants.twins)
        for env in envs[1:] if not (facts.has_widened or facts.is_void) else ():
            twins, differing = constants.match([env], is_fresh=True)
            all_twins.append(twins)
            for read in differing:
                if not note_variation(facts, constants, read):
                    raise Obstacle(
                        f"`{read.key}` differs between environments, and is no attribute",
                        "Keep it in an attribute of the environment.",
                        read.location,
                    )
            if differing:
                break
            facts.observe(twins)
        if len(all_twins) > 1 and not facts.has_widened:
            _check_apart(facts, constants, *all_twins[:2])
    except Obstacle as obstacle:
        found.obstacles.append(obstacle)
    return all_twins


def note_variation(facts: Facts, constants: Constants, read: Read) -> bool:
    """Make a field of a constant that has turned out to vary. Returns whether it can be one."""
    kind = type(read.owner)
    is_own = read.getter is own_attribute and not constants.is_shared(read.owner)
    if not is_own or kind in facts.heap_classes:
        return False
    facts.varying.add((kind, read.key))
    facts.has_widened = True
    return True


def _objects_in(value: Any, facts: Facts) -> list[Any]:
    objects: list[Any] = []
    fingerprint(value, objects, facts.heap_classes, with_contents=False)
    return [found for found in objects if not isinstance(found, types.FunctionType)]


def _watch_aliases(env: Episodes, facts: Facts, constants: Constants) -> None:
    """Keep attributes that compiled code never reads in step with state that they share."""
    held = [own_attribute(owner, key[1]) for key, (owner, _) in facts.fields.items()]
    in_state = {id(found) for found in _objects_in(held, facts)} - set(constants.names)
    for owner in filter(constants.has, Layers(env.env)):
        for name, value in own_attributes(owner).items():
            is_seen = (id(owner), own_attribute, name) in constants.reads
            if is_atom(value) or is_seen or (id(owner), name) in facts.fields:
                continue
            shared = [id(found) for found in _objects_in(value, facts) if id(found) in in_state]
            if any(found in facts.changing for found in shared):
                facts.add_field(owner, name, None)
            elif shared:
                constants.record(constants.look(owner, own_attribute, name, None))


def _check_apart(facts: Facts, constants: Constants, first: Twins, second: Twins) -> None:
    for (_, name), (owner, location) in facts.fields.items():
        if first.own(owner) is second.own(owner):
            raise Obstacle(
                f"`{name}` is changed, and its {type(owner).__name__} is one object for all "
                "environments",
                "Make a new one for each.",
                location,
            )
        one, other = (
            _objects_in(own_attribute(x.own(owner), name), facts) for x in (first, second)
        )
        shared = {id(x) for x in one if not constants.has(x)} & set(map(id, other))
        if not shared.isdisjoint(facts.changing):
            raise Obstacle(
                f"`{name}` is changed, and is one object for all environments",
                "Give each its own copy in __init__.",
                location,
            )


def _texts_in_state(state: Layout, found: Translation) -> list[Obstacle]:
    reached = [state]
    for layout in reached:
        leaves = (leaf for type_ in layout.fields.values() for leaf in leaves_of(type_))
        reached += {leaf.layout for leaf in leaves if isinstance(leaf, Heap)} - set(reached)
    return [
        Obstacle(
            "text that is put together while running is kept",
            "Keep the numbers, and put the text together where it is shown.",
            location,
        )
        for layout, location in found.text_stores.items()
        if Heap(layout).layout in reached
    ]
