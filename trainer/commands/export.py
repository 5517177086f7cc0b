"""`export`: a run's policy as an ONNX file or a C header, which runs without this package."""

from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config
from trainer.storage.outputs import MODEL_SUFFIXES, output_path


def main(flags: FlagValues) -> None:
    path = output_path(flags.to, "--to", MODEL_SUFFIXES)
    with configured(flags, stored_config(flags), needs="") as (settings, config):
        from trainer.deploy.stored_run import export_policy, policy_of_run

        policy = policy_of_run(settings, flags.checkpoint, agent=flags.agent)
        exported = export_policy(policy, settings, config.unwritten, path)
    checked = ", checked against the policy" if exported.is_checked else ""
    print(f"Wrote {path}{checked}. {exported.how_to_call}")
