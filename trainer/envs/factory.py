"""Turn the config's names into environments. Mistakes in them are found before any is built."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from trainer.config import registry
from trainer.config.imports import import_module, name_that_loaded
from trainer.config.setting_types import Reference, convert
from trainer.envs import atari_seeding, doom, suites
from trainer.envs.games.apis import is_game
from trainer.envs.games.joint import JointEnv
from trainer.envs.games.registry import RegisteredGame, find_game, registered_games
from trainer.envs.taps import RawEpisode
from trainer.errors import ConfigError, suggestion

Wrapper = tuple[Callable[..., Any], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """A recipe for environment number `index`, which can be sent to another process."""

    source: Registration | Callable[..., Any]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: Sequence[Wrapper] = ()
    index_kwarg: str | None = None
    first_index: int = 0
    modules: tuple[str, ...] = ()  # imported for what they register
    autoreset_mode: str | None = None  # of a vector environment, over what it declares
    one_per_process: bool | None = False  # whether each needs a process; None is to find out
    title: str | None = None  # its name, where that of `source` says too little
    # What the `JointEnv` around a PettingZoo environment passes on.
    with_state: bool = False
    info_keys: tuple[str, ...] = ()

    @classmethod
    def resolve(
        cls,
        env_name: str | None,
        env_class: Any = None,
        kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        index_kwarg: str | None = None,
        first_index: int = 0,
    ) -> "EnvFactory":
        """The factory that `train_rl`'s settings describe. `env_class` wins over `env_name`."""
        modules: tuple[str, ...] = ()
        kwargs, title = dict(kwargs or {}), None
        if env_class is not None:
            source = convert(env_class, Reference, "train_rl.env_class")
            title = _module_of_game(source)
        elif env_name:
            source, modules = _registration(env_name)
            if isinstance(source, RegisteredGame):
                kwargs, title = source.kwargs | kwargs, env_name
                source = source.creator
        else:
            raise ConfigError(
                "No environment is chosen. Pass --config_file=ppo_cartpole.gin, or set "
                "train_rl.env_name = 'CartPole-v1' or train_rl.env_class."
            )
        layers = [_wrapper(item) for item in wrappers]
        factory = cls(source, kwargs, layers, index_kwarg, first_index, modules, title=title)
        if not isinstance(source, Registration):
            factory.load()
        return factory

    @property
    def name(self) -> str:
        own = getattr(self.source, "id", None) or getattr(self.source, "__name__", "environment")
        return self.title or own

    @property
    def is_registered(self) -> bool:
        """Whether it is chosen by an id in Gymnasium's registry, and not by a class."""
        return isinstance(self.source, Registration)

    @property
    def is_standard(self) -> bool:
        """Whether the environment and all its wrappers are ours, or those of a standard suite."""
        creator = self.source.entry_point if isinstance(self.source, Registration) else self.source
        parts = [creator, *(wrapper for wrapper, _ in self.wrappers)]
        names = [
            part if isinstance(part, str) else getattr(part, "__module__", "") for part in parts
        ]
        return all(map(suites.is_standard, names))

    @property
    def is_vector(self) -> bool:
        """Whether it makes a Gymnasium vector environment."""
        source: Any = getattr(self.source, "func", self.source)  # through functools.partial
        if inspect.isclass(source):
            return issubclass(source, gym.vector.VectorEnv)
        return callable(source) and "num_envs" in inspect.signature(source).parameters

    @property
    def takes_render_mode(self) -> bool:
        accepted = _parameters(self.source) if callable(self.source) else None
        return accepted is None or "render_mode" in accepted

    def rendering(self) -> "EnvFactory":
        """The same environment, drawing into arrays."""
        if self.is_vector:
            raise ConfigError(f"A video cannot be made of {self.name}, a vector environment.")
        if not self.takes_render_mode:
            return self
        return dataclasses.replace(self, kwargs=self.kwargs | {"render_mode": "rgb_array"})

    def load(self) -> None:
        """Do the imports that building needs, and check the arguments."""
        for module in self.modules:
            import_module(module, "train_rl.env_name")
        names = list(self.kwargs)
        if self.index_kwarg:
            names.append(self.index_kwarg)
        if isinstance(self.source, Registration):
            names = [name for name in names if name not in inspect.signature(gym.make).parameters]
        with suites.explaining_missing_extras():
            _check_arguments(self._creator(), names, self.name, "train_rl.env_kwargs")

    def configurable(self) -> registry.Configurable | None:
        """Gin's entry for the environment's class, if it has one. Imports nothing new."""
        entry = getattr(self.source, "entry_point", None)
        if isinstance(entry, str) and entry.partition(":")[0] not in sys.modules:
            return None
        return registry.configurable_of(self._creator())

    def _creator(self) -> Any:
        creator = self.source.entry_point if isinstance(self.source, Registration) else self.source
        return load_env_creator(creator) if isinstance(creator, str) else creator

    def arguments(self, index: int) -> dict[str, Any]:
        """The arguments of environment `index`: a copy, as a worker process would have."""
        number = {self.index_kwarg: self.first_index + index} if self.index_kwarg else {}
        return {name: _own_copy(value) for name, value in self.kwargs.items()} | number

    def build(self, index: int) -> tuple[Any, RawEpisode | None]:
        """The wrapped environment, and if it has wrappers, the count of its own episode."""
        kwargs = self.arguments(index)
        with suites.explaining_missing_extras():
            if isinstance(self.source, Registration):
                # We check every output ourselves, with messages that name the environment.
                gym.registry[self.source.id] = self.source  # a worker has not run the main script
                env = gym.make(self.source.id, **{"disable_env_checker": True, **kwargs})
            else:
                env = self.source(**kwargs)
            atari_seeding.seed_without_reloading(env)
            raw = RawEpisode(env) if self.wrappers else None
            for wrapper, arguments in self.wrappers:
                env = self._wrapped(env, wrapper, arguments)
            _check_is_environment(env, f"{self.name} in its wrappers" if raw else self.name)
        if is_game(env):
            if raw:
                raw.remove()
            return JointEnv(env, self.name, self.with_state, self.info_keys), None
        return doom.OwnFolder(env) if doom.is_doom(env) else env, raw

    def _wrapped(self, env: Any, wrapper: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """What is not yet an environment may be wrapped, since the wrapper may make it one."""
        try:
            return wrapper(env, **arguments)
        except Exception as error:
            if is_game(env) and inspect.isclass(wrapper) and issubclass(wrapper, gym.Wrapper):
                raise ConfigError(
                    f"{wrapper.__name__} is a wrapper for Gymnasium, and {self.name} is for "
                    "PettingZoo. SuperSuit has wrappers for that.",
                    "train_rl.wrappers",
                ) from None
            if "`gymnasium.Env`" in str(error):  # Gymnasium's refusal, which says less than ours
                _check_is_environment(env, self.name)
            raise


def _own_copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # a lock or a connection, which the in-process backends can share
        return value


def _module_of_game(source: Any) -> str | None:
    """The module's name, for a function that is called as all of PettingZoo's makers are."""
    module, _, name = (name_that_loaded(source) or "").partition(":")
    return module.rpartition(".")[2] if name in ("env", "raw_env", "parallel_env") else None


def _registration(env_name: str) -> tuple[Registration | RegisteredGame, tuple[str, ...]]:
    """The registry's entry for an id, and the modules that were imported to register it."""
    module, _, name = env_name.rpartition(":")
    if module:
        import_module(module, "train_rl.env_name")
    elif name not in gym.registry:
        module = suites.import_suite_of(name)
    versions = [found for found in gym.registry.values() if found.id.rpartition("-v")[0] == name]
    latest = max(versions, key=lambda found: found.version or 0, default=None)
    if found := gym.registry.get(name, latest) or find_game(name):
        return found, (module,) if module else ()
    hint = suggestion(name, [*gym.registry, *registered_games(name)])
    if module and hasattr(sys.modules[module], name):
        hint = f" To use the class, write train_rl.env_class = '{env_name}'."
    raise ConfigError(f"There is no environment '{name}'.{hint}", "train_rl.env_name")


def _wrapper(item: Any) -> Wrapper:
    is_pair = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], dict)
    target, arguments = item if is_pair else (item, {})
    wrapper = convert(target, Reference, "train_rl.wrappers")
    _check_arguments(
        wrapper, list(arguments), getattr(wrapper, "__name__", ""), "train_rl.wrappers"
    )
    _check_required(wrapper, arguments)
    return wrapper, arguments


def _check_required(wrapper: Any, arguments: dict[str, Any]) -> None:
    if registry.configurable_of(wrapper) or id(wrapper) in registry.scoped_references():
        return  # gin may supply them
    try:
        inspect.signature(wrapper).bind(None, **arguments)
    except ValueError:  # it has no signature
        return
    except TypeError as error:
        name = getattr(wrapper, "__name__", "A wrapper")
        raise ConfigError(
            f"{name}: {error}. Give arguments as a pair: ({name}, {{'name': value}}).",
            "train_rl.wrappers",
        ) from None


def _parameters(target: Any) -> set[str] | None:
    """The names that a class or function takes, or None if it may take any."""
    constructor = target.__init__ if inspect.isclass(target) else target
    if constructor is object.__init__:
        return set()
    try:
        parameters = inspect.signature(constructor).parameters
    except (TypeError, ValueError):
        return None
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return None if takes_any else set(parameters) - {"self", "env"}


def _check_arguments(target: Any, names: list[str], label: str, setting: str) -> None:
    accepted = _parameters(target)
    for name in names:
        if accepted is not None and name not in accepted:
            message = f"{label} takes no argument '{name}'.{suggestion(str(name), accepted)}"
            raise ConfigError(message, setting)


def _check_is_environment(env: Any, name: str) -> None:
    if any(base.__module__.startswith("gym.") for base in type(env).__mro__):
        raise ConfigError(f"{name} is written for the old `gym`. {OLD_GYM_ADVICE}")
    if isinstance(env, gym.vector.VectorEnv):
        raise ConfigError(
            f"{name} makes a vector environment. Give it a `num_envs` parameter, so that the "
            "trainer knows it for one."
        )
    for attribute in ("observation_space", "action_space", "reset", "step"):
        if not hasattr(env, attribute):
            raise ConfigError(f"{name} is not an environment: it has no `{attribute}`.")


OLD_GYM_ADVICE = (
    "Port it to Gymnasium, where reset(seed=None, options=None) returns (observation, info) and "
    "step returns (observation, reward, terminated, truncated, info), or wrap it with shimmy."
)
