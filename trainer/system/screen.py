"""Whether there is a screen."""

import os
import sys


def can_open_a_window() -> bool:
    """False on Linux without a display, unless SDL has been told what to draw on."""
    named = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}
    return sys.platform != "linux" or any(map(os.environ.get, named))
