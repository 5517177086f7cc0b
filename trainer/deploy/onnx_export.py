"""The deterministic policy as an ONNX model, from raw observations to the environment's actions."""

import contextlib
import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from trainer.deploy.deployed import (
    STATE_OUT,
    Deployed,
    Exported,
    expected_outputs,
    random_inputs,
    require_same,
    statistics_not_included,
)
from trainer.networks.policy import Policy

if TYPE_CHECKING:
    from onnx import ModelProto

_TRIAL_ROWS = (1, 64)


def to_onnx(policy: Policy, wrappers: list[str]) -> Exported:
    """The policy as an ONNX model that has been run and compared with it."""
    example = random_inputs(policy, 2)
    outputs = [leaf.name for leaf in policy.spec.actions]
    if policy.memory:
        outputs.append(STATE_OUT)
    with _quiet():
        program = torch.onnx.export(
            Deployed(policy, list(example)).eval(),
            tuple(map(torch.from_numpy, example.values())),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(tuple({0: "batch"} for _ in example),),
            dynamo=True,  # the default only from torch 2.9
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # which holds stack traces, with the paths of this machine
        del node.metadata_props[:]
    model.metadata_props.add(key="wrappers_not_included", value=json.dumps(wrappers))
    if policy.wrapper_statistics:
        model.metadata_props.add(key="wrapper_statistics", value=statistics_not_included(policy))
    _require_same_actions(model, policy)
    names = f"Inputs: {', '.join(example)}. Outputs: {', '.join(outputs)}."
    return Exported(model.SerializeToString(), is_checked=True, how_to_call=names)


def _require_same_actions(model: "ModelProto", policy: Policy) -> None:
    runtime = _runtime_for(model)
    for rows in _TRIAL_ROWS:
        inputs = random_inputs(policy, rows)
        expected = expected_outputs(policy, inputs)
        for name, got in zip(expected, runtime.run(None, inputs), strict=True):
            require_same(got, expected[name], name, "ONNX model")


def _runtime_for(model: "ModelProto") -> Any:
    """ONNX Runtime, or on a Python for which it has no wheel, ONNX's own slow evaluator."""
    if importlib.util.find_spec("onnxruntime") is None:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reads the switch on import
    import onnxruntime

    return onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's remarks, which concern its own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
