"""`export`: a run's policy as an ONNX file that runs without this package."""

from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config
from trainer.storage.outputs import MODEL_SUFFIXES, output_path


def main(flags: FlagValues) -> None:
    path = output_path(flags.to, "--to", MODEL_SUFFIXES)
    with configured(flags, stored_config(flags), needs="") as (settings, config):
        from trainer.deploy.stored_run import export_policy, policy_of_run

        policy = policy_of_run(settings, flags.checkpoint, agent=flags.agent)
        graph = export_policy(policy, settings, config.unwritten, path).graph
    inputs = ", ".join(value.name for value in graph.input)
    outputs = ", ".join(value.name for value in graph.output)
    print(f"Wrote {path}, checked against the policy. Inputs: {inputs}. Outputs: {outputs}.")
