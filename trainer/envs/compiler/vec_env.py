"""The vector backend that steps compiled environments, with their Python at hand."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from absl import logging

from trainer.envs.compiler import passes, runtime, saving
from trainer.envs.compiler.checking import Schedule, difference
from trainer.envs.compiler.episodes import Episodes, Plan
from trainer.envs.compiler.memory import Misfit, NoRoom
from trainer.envs.compiler.obstacles import CannotCompile, Obstacle
from trainer.envs.compiler.program import Program, first_heap_size
from trainer.envs.compiler.shares import CompiledShare, run_together, thread_shares
from trainer.envs.factory import EnvFactory
from trainer.envs.games.joint import JointEnv
from trainer.envs.info_keys import SETTING
from trainer.envs.spec import Obs
from trainer.envs.statistics import Statistics
from trainer.envs.vector import isolation
from trainer.envs.vector.base import Step
from trainer.envs.vector.buffers import LastInfos
from trainer.envs.vector.group import EnvError, Group, GroupTask
from trainer.envs.vector.grouped import DummyVecEnv
from trainer.envs.vector.slot import Progress, Slot
from trainer.envs.vector.stretch import LAST_INFO, SHORTEST_STRETCH, PortablePolicy, Stretch
from trainer.errors import ConfigError

_LOST = "lost/"


class CompiledVecEnv(DummyVecEnv):
    """Environments whose `step` and `reset` run as machine code.

    Each has its Python objects and a row of memory. The row holds its state while it steps. For
    anything else, such as a call or a checkpoint, the state is copied to the objects, where
    `DummyVecEnv` does the work, and it is copied back before the next step.
    """

    def __init__(self, factory: EnvFactory, n_envs: int) -> None:
        self._in_python = set(range(n_envs))  # the environments whose rows are out of date
        self._episodes: list[Episodes] = []
        self._module: passes.Module | None = None
        self._was_called = False  # since the rows were written. A call may change anything.
        self._heap_size = first_heap_size(n_envs)
        self.schedule = Schedule(n_envs)
        super().__init__(factory, n_envs)
        self._slots = self._group.slots
        if isinstance(self._slots[0].env, JointEnv):
            self.close()
            message = (
                f"{factory.name} has several agents, so it is not compiled. Use SubprocVecEnv."
            )
            raise ConfigError(message, "train_rl.vec_env_class")

    def reset(self, seed: int) -> Obs:
        obs = super().reset(seed)
        if self._module:
            self._connect()
            return obs
        plan = Plan.of(self.spec, self.info_keys)
        self._episodes = [Episodes(x.layers, x.raw, plan, x.index) for x in self._slots]
        self._to_rows()
        if self.one_per_process and self.program.module.reset_obstacles:
            problem = "NativeVecEnv runs this one's reset in Python, for all in one process"
            raise isolation.refusal(self._factory, problem, "Use SubprocVecEnv.")
        for line in self.program.module.notes:
            logging.warning("%s", line)
        return obs

    def step(self, action: np.ndarray) -> Step:
        if self._in_python:
            self._to_rows()
        buffers, schedule = self._buffers, self.schedule
        buffers.action[...] = action
        result = self.program.step_all()
        schedule.steps += 1
        if result < 0:
            raise self._failure(-1 - result)
        if not result and schedule.steps < schedule.next_due:
            return buffers.plain_step
        ended = (buffers.terminated | buffers.truncated).nonzero()[0].tolist() if result else []
        infos = self._last_infos(ended)
        if schedule.steps >= schedule.next_due:
            self._check_if_due(infos)
        if ended and self.program.module.reset_obstacles:
            waiting = [env for env in ended if env not in self._in_python]
            self.run_python(lambda: self._reset_in_python(waiting))
        if result >= runtime.CROWDED:
            self._to_python(range(self.n_envs))
        return buffers.step_with_ends(infos) if ended else buffers.plain_step

    def shortest_stretch(self, policy: PortablePolicy) -> float:
        if not self.schedule.allows_stretches or type(self).step is not CompiledVecEnv.step:
            return math.inf
        if self._in_python:
            self._to_rows()  # After a call, that may compile a reset that has to stay in Python.
        return math.inf if self.program.module.reset_obstacles else SHORTEST_STRETCH

    def act(self, stretch: Stretch) -> None:
        schedule = self.schedule
        stretch.divide(thread_shares(stretch.policy), self._buffers.arrays)
        halts_for = schedule.begin_stretch(stretch.steps)
        first_step = schedule.steps
        while behind := stretch.behind():
            shares = self._shares_for(stretch.policy)
            self.program.watch(schedule.watched)
            for number in behind:
                shares[number].start(stretch.orders(number), halts_for)
            run_together([shares[number] for number in behind])
            for number in behind:
                stretch.take(number, shares[number].finish())
                if shares[number].result < 0:
                    raise self._failure(-1 - shares[number].result)
            for number in behind:
                if schedule.watched in shares[number].envs:
                    schedule.steps = first_step + stretch.taken[number]
                    if self._check_after_piece(shares[number]):
                        halts_for = None
            if any(shares[number].result >= runtime.CROWDED for number in behind):
                self._to_python(range(self.n_envs))
        schedule.steps = first_step + stretch.steps
        schedule.advance()
        self.program.watch(schedule.watched)

    def with_first(self, fn: Callable[..., Any], *args: Any) -> Any:
        self._to_python([0])
        self._was_called = True
        return self._group.with_first(fn, args)

    def statistics(self) -> Statistics:
        # Every epoch asks, and most environments have none to copy to Python for.
        return super().statistics() if self._slots[0].normalizers else {}

    def state_dict(self) -> dict[str, Any]:
        self._to_rows()  # after which all that a call has changed is a field
        states = self._on_envs(Group.state_dict)
        for env, state in enumerate(states):
            del state["journal"]  # Compiled steps keep none.
            state["compiled"] = saving.saved(self.program, env)
        return {"envs": states}

    def restore(self, state: dict[str, Any], replay: bool) -> tuple[Obs, dict[int, str]]:
        states = state["envs"]
        if not (replay and "compiled" in states[0]):
            return super().restore(state, replay)
        self._to_python(range(self.n_envs))
        self._was_called = True
        for slot, own in zip(self._slots, states, strict=True):
            slot.take_over(own)
        if any(self._restore_fields(states)):
            self._to_rows()  # What is restored so far may lead the code to the rest.
            self._to_python(range(self.n_envs))
            self._was_called = True
        causes = {}
        for env, missing in enumerate(self._restore_fields(states)):
            lost_call = self.program.module.reset_obstacles and states[env]["untracked_call"]
            if missing:
                causes[env] = f"the environment's code no longer fits its saved {missing[0]}"
            elif lost_call:
                causes[env] = f"without a state_dict, whatever calls of {lost_call} changed is lost"
        self._reset_in_python(causes)
        return self._buffers.obs, causes

    def _restore_fields(self, states: list[dict[str, Any]]) -> list[list[str]]:
        return [saving.restore(self.program, i, own["compiled"]) for i, own in enumerate(states)]

    def _on_groups(self, task: GroupTask, *args: Any) -> list[Any]:
        self._to_python(range(self.n_envs))
        self._was_called = True
        return super()._on_groups(task, *args)

    # Between Python and the rows

    def _to_python(self, envs: Iterable[int]) -> None:
        for env in envs:
            if env not in self._in_python:
                self._set_python_state(env, self.program.read(env))
                self._in_python.add(env)

    def _set_python_state(self, env: int, state: dict[Any, Any]) -> None:
        self.program.set_python_state(env, state)
        own = self._episodes[env]
        totals = dict(zip(self.info_keys, own.info_totals, strict=True))
        self._slots[env].progress = Progress(own.seed, own.episode, own.length, own.reward, totals)

    def _take_progress(self, env: int) -> None:
        own, slot = self._episodes[env], self._slots[env]
        own.seed, own.episode, own.length, own.reward, totals = slot.progress
        own.reward = float(own.reward)
        own.info_totals = tuple(totals.get(key, 0.0) for key in self.info_keys)
        slot.journal.clear()

    def _to_rows(self) -> None:
        """Bring the rows up to date, compiling again if the code does not fit what Python did."""
        for env in self._in_python:
            self._take_progress(env)
        fits = self._module is not None and self._constants_hold()
        self._was_called = False
        if not fits:
            self._compile()
        while True:
            try:
                for env in sorted(self._in_python):
                    self.program.write(env)
                    self._in_python.remove(env)
                return
            except NoRoom:
                self._to_python(range(self.n_envs))
                self._heap_size *= 4
                self.program.allocate(self._heap_size)
            except Misfit:
                if not fits:
                    raise self._refusal("the state holds a value that its type does not") from None
                fits = False
                self._compile()
            except OverflowError as error:
                raise self._refusal(f"in the state, {error}") from None

    def _refusal(self, problem: str) -> CannotCompile:
        advice = "Keep the state in numbers, arrays and lists."
        return CannotCompile(self._factory.name, [Obstacle(problem, advice)])

    def _constants_hold(self) -> bool:
        module = self.program.module
        constants = module.found.constants
        for number, env in enumerate(sorted(self._in_python)):
            twins, differing = constants.match([self._episodes[env]], is_fresh=number > 0)
            for read in differing:
                if not (passes.note_variation(module.facts, constants, read) or self._was_called):
                    obstacle = Obstacle(
                        f"`{read.key}` has changed, in a reset perhaps, and is not the "
                        "environment's own",
                        "Keep it in an attribute of the environment.",
                        read.location,
                    )
                    raise CannotCompile(self._factory.name, [obstacle])
            if differing:
                return False
            self.program.twins[env] = twins
        return True

    def _compile(self) -> None:
        self._to_python(range(self.n_envs))
        try:
            self._module = passes.translate(self._episodes, self._module)
        except passes.Blocked as blocked:
            raise CannotCompile(self._factory.name, blocked.obstacles) from None
        self.program = Program(self._module, self._heap_size)
        self._connect()

    def _connect(self) -> None:
        """Give the program's ports the buffers, and arrays for what those do not hold."""
        ports = self.program.module.found.ports
        keys = [name for name in ports if name.startswith(LAST_INFO)]
        self._info_names = [name.removeprefix(LAST_INFO) for name in keys]
        self._numbers = np.full((self.n_envs, len(keys)), math.nan)
        self._lost = {name: np.zeros(self.n_envs) for name in ports if name.startswith(_LOST)}
        columns = dict(zip(keys, self._numbers.T, strict=True))
        self._shares_policy: PortablePolicy | None = None
        self.program.connect(self._buffers.arrays | columns | self._lost)
        self.program.watch(self.schedule.watched)

    def _reset_in_python(self, envs: Iterable[int]) -> None:
        for env in envs:
            self._to_python([env])
            self._group.on_slot(self._slots[env], Slot.start_next_episode, "in reset")

    def _shares_for(self, policy: PortablePolicy) -> list[CompiledShare]:
        """Each thread's share of a stretch, with the rows up to date."""
        if self._in_python:
            self._to_rows()
        if self._shares_policy is not policy:
            self._shares_policy = policy
            self._shares = [
                CompiledShare(self.program, policy, envs, self._buffers, self._lost)
                for envs in thread_shares(policy)
            ]
        return self._shares

    # Results

    def _last_infos(self, ended: list[int]) -> LastInfos:
        if not (ended and self._info_names):
            return {}
        rows = self._numbers[ended].tolist()
        self._numbers[ended] = math.nan
        names = self._info_names
        return {
            env: {name: number for name, number in zip(names, row, strict=True) if number == number}
            for env, row in zip(ended, rows, strict=True)
        }

    def _where(self, env: int, episode: int, length: int) -> tuple[str, str]:
        who = f"Environment {env} ({self._factory.name})"
        return who, f"after {length} steps of its episode {episode + 1}"

    def _failure(self, env: int) -> Exception:
        failure = self.program.failure(env)
        keys = [(id(self._episodes[0]), name) for name in ("episode", "length")]
        who, when = self._where(env, *(self.program.read_field(env, key) for key in keys))
        if failure.error == "ConfigError" and not failure.stack:
            advice = f"Every step must give a number for each of {SETTING}; 0 will do."
            return ConfigError(f"{who} {failure.message}. {advice}", SETTING)
        if failure.error == "BadOutputError":
            return EnvError(f"{who} returned a bad value {when}: {failure.message}.")
        lines = "".join(
            f'  File "{place.file}", line {place.line}\n    {place.text}\n'
            for place in failure.stack
        )
        if failure.error:
            return EnvError(
                f"{who} raised an exception {when}:\n{lines}{failure.error}: {failure.message}"
            )
        return EnvError(
            f"{who} cannot go on in compiled code {when}, since {failure.message}:\n{lines}"
            "Change that line, or use SubprocVecEnv."
        )

    # Checking

    def _check_if_due(self, infos: LastInfos) -> None:
        schedule = self.schedule
        if schedule.is_due(self._watched_has_ended):
            self._check_watched(infos.get(schedule.watched, {}))
        schedule.advance()
        self.program.watch(schedule.watched)

    def _check_after_piece(self, share: CompiledShare) -> bool:
        """Check the watched environment's latest step if it is due. Say whether that was an end."""
        has_ended = self._watched_has_ended
        if self.schedule.is_due(has_ended):
            self._check_watched(share.last_info(self.schedule.watched))
        return has_ended

    @property
    def _watched_has_ended(self) -> bool:
        env = self.schedule.watched
        return bool(self._buffers.terminated[env] or self._buffers.truncated[env])

    def _check_watched(self, info: dict[str, float]) -> None:
        has_ended = self._watched_has_ended
        self.run_python(lambda: self._check(self.schedule.watched, has_ended, info))
        self.schedule.note_check(has_ended)
        self._warn_of_losses()

    def _check(self, env: int, has_ended: bool, info: dict[str, float]) -> None:
        """Have Python take the step that the watched environment has just taken."""
        program, buffers, slot = self.program, self._buffers, self._slots[env]
        module = program.module
        ours = {name: array[env].copy() for name, array in buffers.arrays.items()}
        self._set_python_state(env, program.read(env, before_step=True))
        who, when = self._where(env, slot.episode, slot.length)
        buffers.terminated[env] = buffers.truncated[env] = False
        action = self.spec.unpack(buffers.action[env : env + 1])[0]
        numbers = self._group.on_slot(slot, lambda slot: slot.step(action), f"in Python, {when}")
        self._take_progress(env)

        compared = {
            f"the {name}": (ours[name], array[env]) for name, array in buffers.arrays.items()
        }
        known = {key: x for key, x in (numbers or {}).items() if key in self._info_names}
        compared["the info"] = info, known
        if has_ended and module.reset_obstacles:  # Python's reset is then the only one.
            by_reset = ("the obs/", "the episode_number", "the episode_length")
            compared = {name: x for name, x in compared.items() if not name.startswith(by_reset)}
            self._in_python.add(env)
        else:
            python = program.python_state(env)
            compared |= {f"{key[1]} ": (x, python[key]) for key, x in program.read(env).items()}
        for name, pair in compared.items():
            if found := difference(*pair, module.facts.heap_classes):
                raise self._disagreement(env, f"{who} differs from its Python {when}", name, found)
        if env not in self._in_python:
            for name, array in buffers.arrays.items():
                array[env] = ours[name]

    def _disagreement(self, env: int, start: str, name: str, found: str) -> EnvError:
        _, differing = self.program.module.found.constants.match([self._episodes[env]])
        cause = "That is a fault of the compiler. Use SubprocVecEnv."
        if differing:
            cause = (
                f"`{differing[0].key}` was taken to be constant at {differing[0].location}, and "
                "has changed. Change it only inside the environment, or through envs.call."
            )
        return EnvError(f"{start}: {name.strip()}{found}. {cause}")

    def _warn_of_losses(self) -> None:
        for leaf in self.spec.observations:
            lost = self._lost.get(_LOST + leaf.name)
            if lost is not None and lost.any():
                self._slots[0].casts.checked(lost, leaf)
