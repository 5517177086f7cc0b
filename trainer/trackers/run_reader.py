"""Follow a run's folder while another process trains in it."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from trainer.storage.checkpoints import Checkpoint, Checkpoints
from trainer.storage.folder import CONFIG_FILE, METRICS_FILE
from trainer.trackers.tracker import Epoch, step_of


class RunReader:
    """Reads each epoch once, from the first on. The files that it makes go into `scratch`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch
        self._bytes_read = 0
        self._loaders: dict[Path, LegacyEventFileLoader] = {}
        self._videos: dict[int, dict[str, Path]] = {}  # by step and tag

    def new_epochs(self) -> Iterator[Epoch]:
        with (self._folder / METRICS_FILE).open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        if lines:
            self._read_videos()  # An epoch's are written before its line.
        for row in map(json.loads, lines):
            step = step_of(row)
            scalars = {tag: value for tag, value in row.items() if value is not None}
            yield Epoch(step, scalars, self._videos.pop(step, {}))

    def final_policy(self) -> Path | None:
        """If the run is finished, a folder with just what `load_policy` and `export` need."""
        checkpoints = Checkpoints(self._folder)
        if not (names := checkpoints.names()):
            return None
        last = Checkpoint(checkpoints.path / names[0])
        facts = last.facts
        if not facts["stopped"] and facts["epoch_start"] < facts["clock"]["total_steps"]:
            return None
        policy = self._scratch / "policy"
        copy = Checkpoints(policy).path / names[0]
        copy.mkdir(parents=True, exist_ok=True)
        shutil.copy(self._folder / CONFIG_FILE, policy)
        for name in ("checkpoint.json", "policy.safetensors"):
            shutil.copy(last.path / name, copy)
        return policy

    def _read_videos(self) -> None:
        for path in sorted(self._folder.glob("events.out.tfevents.*")):
            if path not in self._loaders:
                self._loaders[path] = LegacyEventFileLoader(str(path))
            for event in self._loaders[path].Load():
                for value in event.summary.value:
                    if value.HasField("image"):
                        file = self._scratch / f"{Path(value.tag).name}-{event.step}.gif"
                        file.write_bytes(value.image.encoded_image_string)
                        self._videos.setdefault(event.step, {})[value.tag] = file
