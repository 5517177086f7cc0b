"""An operator without a rule stays torch's: the replay calls it between its own kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.accelerate.graph import Graph, UnsupportedError, Value
from trainer.accelerate.nests import leaves, map_nest
from trainer.accelerate.recording import Call, View
from trainer.accelerate.storages import numpy_type
from trainer.accelerate.strides import Shape, inverse, memory_order


@dataclasses.dataclass(eq=False)
class TorchCall:
    """A recorded call that torch makes again, on the arrays of a compiled program."""

    call: Call

    @property
    def name(self) -> str:
        return str(self.call.op)

    @property
    def draws(self) -> bool:
        return draws(self.call)

    def bind(self, operands: Sequence[Tensor], outputs: dict[int, Tensor]) -> Callable[[], None]:
        """A function that makes the call and fills `outputs`.

        `operands` stand for the call's tensors. Each output is keyed by its place in `targets`,
        and has its axes in memory order.
        """
        call, given = self.call, iter(operands)
        written = written_views(call)
        staged: list[tuple[Tensor, Tensor]] = []  # a stand-in, and the operand that refills it
        changed: dict[View, Tensor] = {}

        def argument(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            operand = next(given)
            if leaf not in written and operand.dtype == leaf.dtype:
                return operand
            stand_in = torch.empty_like(operand, dtype=leaf.dtype)
            staged.append((stand_in, operand))
            changed[leaf] = stand_in
            return stand_in

        args, kwargs = map_nest(argument, (call.args, call.kwargs))
        views = targets(call)
        places = {n: out.permute(_axis_order(views[n])) for n, out in outputs.items()}
        if not staged and (direct := _into_place(call, places)):
            return functools.partial(direct, *args, **kwargs)
        run = functools.partial(call.op, *args, **kwargs)
        after_results = [changed[view] for view in views[len(leaves(call.result)) :]]

        def call_and_copy() -> None:
            for stand_in, operand in staged:
                stand_in.copy_(operand)
            result = run()
            found = [result] if type(result) is Tensor else leaves(result)
            found += after_results
            for number, place in places.items():
                place.copy_(found[number])

        return call_and_copy


def _into_place(call: Call, places: dict[int, Tensor]) -> Callable[..., Any] | None:
    """The operator's `out=` form, bound to write its results without a copy, if it has one."""
    views = leaves(call.result)
    if draws(call) or not all(view and view.dtype != torch.bfloat16 for view in views):
        return None
    wanted = [(a.name, str(a.type)) for a in call.op._schema.arguments]
    for name in call.op.overloadpacket.overloads():
        overload = getattr(call.op.overloadpacket, name)
        given = [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]
        outs = [a for a in overload._schema.arguments if a.is_out]
        is_native = torch.Tag.generated not in overload.tags  # a generated one copies
        are_tensors = [str(a.type) for a in outs] == ["Tensor"] * len(views)
        if given == wanted and is_native and are_tensors:
            tensors = [
                places[n] if n in places else torch.empty_strided(v.shape, v.stride, dtype=v.dtype)
                for n, v in enumerate(views)
            ]
            return functools.partial(
                overload, **{a.name: x for a, x in zip(outs, tensors, strict=True)}
            )
    return None


def call_in_torch(graph: Graph, call: Call, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """A value for each of `targets(call)`, laid out in memory as torch laid it out."""
    results = targets(call)
    if (
        call.op.namespace != "aten"
        or named_arguments(call).get("generator") is not None  # a check could not wind it back
        or _shape_follows_data(call)
        or not all(isinstance(result, View | None) for result in results)
        or not any(results)
    ):
        raise UnsupportedError(str(call.op))
    given = [x for x in leaves((args, kwargs)) if isinstance(x, Value)]
    views = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, View)]
    inputs = [_laid_out(x, view) for x, view in zip(given, views, strict=True)]
    torch_call = TorchCall(call)
    values: list[Value | None] = []
    for index, view in enumerate(results):
        if view is None:
            values.append(None)
            continue
        shape = tuple(view.shape[axis] for axis in memory_order(view.stride))
        dtype = numpy_type(view.dtype)
        value = graph.node("Call", *inputs, shape=shape, dtype=dtype, call=torch_call, index=index)
        if draws(call):  # it moves the generator on, even if nothing uses its result
            graph.keep(value)
        values.append(value.permute(_axis_order(view)))
    return values


def targets(call: Call) -> list[Any]:
    """Everything that a call fills: its results, then the arguments that it only overwrites."""
    return leaves(call.result) + [x for x in written_views(call) if x not in leaves(call.result)]


def written_views(call: Call) -> list[View]:
    """The arguments that a call overwrites."""
    given = named_arguments(call)
    written = [
        given.get(argument.name)
        for argument in call.op._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [x for x in leaves(written) if isinstance(x, View)]


def named_arguments(call: Call) -> dict[str, Any]:
    names = [argument.name for argument in call.op._schema.arguments]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _axis_order(view: View) -> Shape:
    """The permutation from a view's axes in memory order to its own."""
    return inverse(memory_order(view.stride))


def _laid_out(x: Value, view: View) -> Value:
    """`x` in the layout that the call was recorded with, on which some of torch's kernels rely."""
    if all(n < 2 or a == b for n, a, b in zip(view.shape, x.strides, view.stride, strict=True)):
        return x
    return x.permute(memory_order(view.stride)).dense().permute(_axis_order(view))


def draws(call: Call) -> bool:
    """Whether it uses the generator. Attention is marked as random even without dropout."""
    names = [argument.name for argument in call.op._schema.arguments]
    is_still = "dropout_p" in names and not named_arguments(call).get("dropout_p")
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_still


def _shape_follows_data(call: Call) -> bool:
    if call.op is torch.ops.aten.index.Tensor:
        return any(index and index.dtype in (torch.bool, torch.uint8) for index in call.args[1])
    return torch.Tag.dynamic_output_shape in call.op.tags
