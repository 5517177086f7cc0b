"""Run an exported model as its user would."""

import pytest


def session_of(model):
    """ONNX Runtime's session for a file or for bytes. Without that package, the test skips."""
    return pytest.importorskip("onnxruntime").InferenceSession(model)
