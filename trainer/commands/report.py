"""`report`: curves and a table across runs and seeds."""

from absl import logging
from absl.flags import FlagValues

from trainer.errors import ConfigError
from trainer.experiments.report import page, picture, ranking, table
from trainer.experiments.report.comparison import compare
from trainer.storage.outputs import output_path, write_output

_RENDERERS = {".html": page.render, ".png": picture.render, ".csv": table.render}
_MAX_NOTES = 20


def main(flags: FlagValues, *folders: str) -> None:
    path = output_path(flags.to or "report.html", "--to", tuple(_RENDERERS))
    if not (sources := [*folders, *filter(None, [flags.output_dir])]):
        raise ConfigError("Name the folders that hold the runs: report runs/sweep --to=report.html")
    comparison = compare(sources, flags.metric)
    write_output(path, _RENDERERS[path.suffix.lower()](comparison))
    for note in comparison.notes[:_MAX_NOTES]:
        logging.warning("%s", note)
    if (more := len(comparison.notes) - _MAX_NOTES) > 0:
        logging.warning("There are %d more such notes, which an .html report lists.", more)
    sizes = [len(group.runs) for task in comparison.tasks for group in task.groups]
    print(ranking.render(comparison), end="\n\n")
    print(f"Wrote {path}. Runs: {sum(sizes):,}. Groups: {len(sizes):,}.")
