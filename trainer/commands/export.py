"""`export`: a run's policy as an ONNX file that runs without this package."""

from absl import logging
from absl.flags import FlagValues

from trainer.commands.arguments import configured, stored_config
from trainer.storage.outputs import output_path, write_output


def main(flags: FlagValues) -> None:
    path = output_path(flags.to, "--to", (".onnx",))
    with configured(flags, stored_config(flags), needs="") as (settings, config):
        from trainer.deploy.configured_policy import policy_of_run
        from trainer.deploy.onnx_export import to_onnx

        given = (item[0] if isinstance(item, tuple | list) else item for item in settings.wrappers)
        wrappers = [getattr(wrapper, "__name__", str(wrapper)) for wrapper in given]
        wrappers += filter(None, [config.unwritten.get("train_rl.wrappers")])
        model = to_onnx(policy_of_run(settings, flags.checkpoint), wrappers)
    write_output(path, model.SerializeToString())
    inputs, outputs = (
        ", ".join(x.name for x in xs) for xs in (model.graph.input, model.graph.output)
    )
    print(f"Wrote {path}, checked against the policy. Inputs: {inputs}. Outputs: {outputs}.")
    if wrappers:
        logging.warning(
            "The file does not include these wrappers; apply them yourself: %s.",
            ", ".join(wrappers),
        )
