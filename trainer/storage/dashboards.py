"""TensorBoard summaries other than scalars: the layout, text, hparams and videos."""

import io
import re
from collections.abc import Sequence

import numpy as np
from tensorboard.compat.proto import tensor_pb2, types_pb2
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams

_CATEGORIES = {
    "Returns": r"(train|eval)/(team/.*/)?episode_return|self_play/rating",
    "Speed": r"timing/(fps|collect_time|update_time)",
    "Losses": r"loss/.*",
    "Lengths": r"(train|eval)/episode_length",
}


def layout(tags: Sequence[str]) -> Summary:
    """The Custom Scalars tab, for the main ones of these tags.

    TensorBoard colours a line by its run alone, so each tag gets a chart of its own.
    """
    described = layout_pb2.Layout()
    for title, pattern in _CATEGORIES.items():
        if own := [tag for tag in tags if re.fullmatch(pattern, tag)]:
            category = described.category.add(title=title)
            for tag in own:
                category.chart.add(title=tag).multiline.tag.append(f"^{re.escape(tag)}$")
    return _string("custom_scalars__config__", "custom_scalars", described.SerializeToString())


def code(tag: str, text: str) -> Summary:
    """Literal text for the Text tab, which renders Markdown. Indenting keeps it as it is."""
    return _string(tag, "text", re.sub(r"(?m)^", "    ", text).encode())


def hyperparameters(settings: dict[str, str]) -> Summary:
    def typed(text: str) -> float | str:
        return float(text) if re.fullmatch(r"-?[\d.]+(e-?\d\d?)?", text) else text

    return hparams.hparams_pb({name: typed(text) for name, text in settings.items()})


def video(tag: str, frames: Sequence[np.ndarray], fps: float) -> Summary:
    height, width = frames[0].shape[:2]
    image = Summary.Image(height=height, width=width, encoded_image_string=gif(frames, fps))
    return Summary(value=[Summary.Value(tag=tag, image=image)])


def gif(frames: Sequence[np.ndarray], fps: float) -> bytes:
    from PIL import Image

    first, *rest = (Image.fromarray(frame) for frame in frames)
    file = io.BytesIO()
    # Browsers slow down any frame shorter than 20 ms.
    first.save(file, "GIF", save_all=True, append_images=rest, duration=max(1000 / fps, 20), loop=0)
    return file.getvalue()


def _string(tag: str, plugin: str, content: bytes) -> Summary:
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content])
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
    return Summary(value=[Summary.Value(tag=tag, tensor=tensor, metadata=metadata)])
