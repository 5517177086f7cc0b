"""`check`: build the run, let it collect and learn a little, and print what would run."""

import contextlib
import textwrap
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from trainer.commands.arguments import configured, warn_of_unused
from trainer.errors import ConfigError
from trainer.storage.archives import check_storable

if TYPE_CHECKING:
    from trainer.accelerate.capture import Captured
    from trainer.run.agent import Agent
    from trainer.run.live_run import LiveRun


def main(flags: FlagValues) -> None:
    with configured(flags) as (settings, config):
        from trainer.run.build import build_run
        from trainer.run.run_folder import RunFolder
        from trainer.run.stored_config import effective_config
        from trainer.run.trial import try_out
        from trainer.training import train_rl

        folder = RunFolder(settings)
        with contextlib.closing(build_run(settings, folder.path)) as run, run.process_state:
            effective = effective_config(train_rl, settings)
            folder.check_config(effective)
            folder.check_data(run)
            advice: list[str] = []
            wrappers = effective.settings["train_rl.wrappers"]
            functions = try_out(run, lambda: advice.extend(_first_advice(run, wrappers)))
            _check_states(run)
            warn_of_unused(config, settings)

            print(effective.text())
            if flags.print_graphs:
                _print_graphs(functions)
            summaries = [("function", function.summary()) for function in functions]
            described = _describe(run, functions)
            for heading, text in described + summaries + [("advice", one) for one in advice]:
                print(f"# {heading + ':':<14}{text}".replace("\n", f"\n# {'':<14}"))
            checked = "dataset" if settings.has_only_data else "environment"
            print(f"# The config and the {checked} are in order.")


def _print_graphs(functions: list["Captured"]) -> None:
    """Print each listing as comments, so that the output as a whole is still a gin file."""
    for function in functions:
        if listing := function.listing():
            print(textwrap.indent(listing, "# ", lambda line: True), end="\n\n")


def _first_advice(run: "LiveRun", wrappers: str) -> list[str]:
    """The advice that the settings and the steps so far call for."""
    from trainer.advice.adviser import Adviser
    from trainer.advice.symptoms import measure

    symptoms = measure(run, run.agent.means.take(), wrappers)
    return [advice.text for advice in Adviser({}).at_first_sight(symptoms)]


def _check_states(run: "LiveRun") -> None:
    """Refuse state of the user's that a checkpoint could not hold."""
    envs = run.cycle.envs or run.eval_envs
    states = {
        "environment": envs.own_states() if envs else [],
        "callbacks": run.callbacks.state_dict(),
        "algorithm": [agent.algorithm_state.state_dict() for agent in run.agents],
    }
    try:
        check_storable(states)
    except TypeError as error:
        raise ConfigError(str(error)) from None


def _describe(run: "LiveRun", functions: list["Captured"]) -> list[tuple[str, str]]:
    """The lines that sum a run up, each with its heading."""
    from trainer.run.environments import subject_of
    from trainer.run.games.game_cycle import GameCycle

    clock = run.clock
    lines = []
    if envs := run.cycle.envs or run.eval_envs:
        text = f"{envs.n_envs} x {subject_of(run.settings)} on {type(envs).__name__}"
        lines.append(("environment", f"{text}, for evaluation" if clock.offline else text))
    if run.data:
        lines.append(("dataset", run.data.summary))
    unit = "gradient steps" if clock.offline else "steps"
    lines.append(("length", f"{clock.total_steps:,} {unit}, in epochs of {clock.epoch_size:,}"))
    if not isinstance(run.cycle, GameCycle):
        lines += _describe_agent(run.agent)
        return lines + _describe_compiling(run) + _describe_acting(run, functions)
    for team in run.cycle.teams:
        lines.append(("team", f"{team.name}: {', '.join(team.agents)}"))
        lines += _describe_agent(team.agent)
    return lines


def _describe_agent(agent: "Agent") -> list[tuple[str, str]]:
    algorithm, spec = agent.algorithm, agent.algorithm.spec
    lines = [("observations", _on_one_line(spec.observation_space))]
    if spec.states:
        lines.append(("state", ", ".join(_on_one_line(leaf.space) for leaf in spec.states)))
    actions = _on_one_line(spec.action_space)
    lines.append(("actions", f"{actions}, masked" if spec.masked else actions))
    name, device = type(algorithm).__name__, algorithm.setup.accelerator.device
    lines.append(("algorithm", f"{name}, {agent.weight_count:,} weights on {device}"))
    for learner in agent.learners:
        updates = learner.setup.clock.gradient_steps
        lines.append(("tried", f"{updates:,} updates of {type(learner).__name__}"))
    return lines


def _describe_compiling(run: "LiveRun") -> list[tuple[str, str]]:
    """Whether the environment is compiled or would be, and if not, what stands in the way."""
    from trainer.envs.compiler.vec_env import CompiledVecEnv
    from trainer.envs.compiler.verdict import verdict
    from trainer.envs.native.backend import is_simulator
    from trainer.envs.vector.grouped import GroupedVecEnv
    from trainer.run.environments import training_factory

    envs = run.cycle.envs
    if isinstance(envs, CompiledVecEnv):
        module, checked = envs.program.module, envs.schedule.checked_steps
        lines = [f"{module.subject} compiled, and {checked} steps equal Python's", *module.notes]
    elif isinstance(envs, GroupedVecEnv) and not is_simulator(training_factory(run.settings)):
        lines = envs.with_first(verdict, envs.spec.description, envs.info_keys)
    else:
        return []
    return [("native", "\n".join(lines))]


def _describe_acting(run: "LiveRun", functions: list["Captured"]) -> list[tuple[str, str]]:
    """Whether the policy, which an online run's first function calls, can leave the trainer."""
    from trainer.envs.vector.stretch import SHORTEST_STRETCH
    from trainer.run.stretches import portable_program

    if run.clock.offline or run.agent.algorithm.cycle_steps < SHORTEST_STRETCH:
        return []
    variant = functions[0].replayable()
    if variant and portable_program(variant):
        return [("acting", "workers and compiled environments can run this policy by themselves")]
    return [("acting", "this policy needs the trainer at every step (see docs/collecting.md)")]


def _on_one_line(space: object) -> str:
    return " ".join(str(space).split())
