import numpy as np
import onnx
import pytest

from trainer.accelerate.encoding import encode_model
from trainer.accelerate.graph import Graph


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "float32",
        "float64",
    ],
)
def test_onnx_reads_back_what_was_encoded(dtype):
    graph, data = Graph(), np.arange(600).reshape(2, 300).astype(dtype)
    x = graph.input((300, 2), np.dtype(dtype))
    joined = graph.concat([x.permute([1, 0]), graph.constant(data)], -1)
    result = joined.cast(np.float32).apply("LeakyRelu", alpha=0.25)
    model = onnx.load_from_string(encode_model(graph, [result]))

    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(model.graph.initializer[0]), data, strict=True
    )
    attributes = {
        a.name: onnx.helper.get_attribute_value(a) for n in model.graph.node for a in n.attribute
    }
    assert (attributes["perm"], attributes["axis"], attributes["alpha"]) == ([1, 0], -1, 0.25)
