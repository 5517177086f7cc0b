"""One layer and direction of `nn.LSTM`, unrolled over time. Sequences are [time, batch, ...].

Torch writes its other recurrent layers in plain operators, which need no rule of their own.
"""

from typing import Any, NamedTuple

from trainer.accelerate.graph import FLOAT32, UnsupportedError, Value
from trainer.accelerate.rules.elementwise import sigmoid
from trainer.accelerate.rules.products import product
from trainer.accelerate.rules.reductions import total
from trainer.accelerate.rules.table import Site, rule


class _Cell(NamedTuple):
    """The values of one time step, each [batch, hidden]."""

    old_hidden: Value
    old_memory: Value
    input_gate: Value
    forget_gate: Value
    candidate: Value
    output_gate: Value
    memory: Value
    squashed: Value  # tanh of the memory
    hidden: Value


def _rows(x: Value) -> Value:
    """A sequence as [time × batch, features]."""
    return x.reshape([x.shape[0] * x.shape[1], x.shape[2]])


def _unrolled(
    x: Value, weights: tuple[Value, ...], hidden: Value, memory: Value, reverse: bool, biased: bool
) -> dict[int, _Cell]:
    """The cell at each time, in the order in which they are computed."""
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"an LSTM of {x.dtype}")
    (length, batch, _), size = x.shape, hidden.shape[-1]
    hidden, memory = hidden.reshape([batch, size]), memory.reshape([batch, size])
    from_input = product(_rows(x), weights[0].transposed()).dense()
    cells = {}
    for t in reversed(range(length)) if reverse else range(length):
        parts = [
            from_input.slice([t * batch, 0], [batch, 4 * size]),
            product(hidden, weights[1].transposed()).dense(),
            *([(weights[2] + weights[3]).expand([batch, 4 * size])] if biased else []),
        ]
        sums = []
        for gate in range(4):
            first, *others = (part.slice([0, gate * size], [batch, size]) for part in parts)
            sums.append(sum(others, first))
        i, f, g, o = sigmoid(sums[0]), sigmoid(sums[1]), sums[2].apply("Tanh"), sigmoid(sums[3])
        new_memory = f * memory + i * g
        squashed = new_memory.apply("Tanh")
        cells[t] = _Cell(hidden, memory, i, f, g, o, new_memory, squashed, o * squashed)
        hidden, memory = cells[t].hidden, new_memory
    return cells


@rule("mkldnn_rnn_layer")
def _lstm(s: Site, x: Value, *arguments: Any) -> tuple[Value, Value, Value, None]:
    """The outputs and the last state. Torch's workspace is left unfilled."""
    weights, (hidden, memory, reverse), biased = arguments[:4], arguments[4:7], arguments[11]
    cells = _unrolled(x, weights, hidden, memory, reverse, biased)
    last = list(cells.values())[-1]
    outputs = s.graph.concat([cells[t].hidden for t in sorted(cells)], 0)
    return outputs, last.hidden, last.memory, None


@rule("mkldnn_rnn_layer_backward")
def _lstm_backward(s: Site, x: Value, *arguments: Any) -> tuple[Value, ...]:
    """Back through time. The graph makes equal nodes once, so the cells are the forward pass's."""
    weights, (hidden, memory), reverse = arguments[:4], arguments[4:6], arguments[12]
    cells = _unrolled(x, weights, hidden, memory, reverse, biased=arguments[16])
    (length, batch, _), size = x.shape, hidden.shape[-1]
    of_outputs, of_hidden, of_memory = (s.typed(0) if g is None else g for g in arguments[9:12])
    of_outputs = of_outputs.expand([length, batch, size])
    of_hidden, of_memory = of_hidden.expand([batch, size]), of_memory.expand([batch, size])
    of_sums = {}
    for t, cell in reversed(cells.items()):
        i, f, g, o = cell.input_gate, cell.forget_gate, cell.candidate, cell.output_gate
        of_hidden = of_hidden + of_outputs.slice([t, 0, 0], [1, batch, size]).reshape([batch, size])
        of_memory = of_memory + of_hidden * o * (1 - cell.squashed * cell.squashed)
        by_gate = [
            of_memory * g * (i * (1 - i)),
            of_memory * cell.old_memory * (f * (1 - f)),
            of_memory * i * (1 - g * g),
            of_hidden * cell.squashed * (o * (1 - o)),
        ]
        of_memory = of_memory * f
        of_sums[t] = s.graph.concat(by_gate, 1)
        of_hidden = product(of_sums[t], weights[1]).dense()
    sums = s.graph.concat([of_sums[t] for t in range(length)], 0)
    old_hidden = s.graph.concat([cells[t].old_hidden for t in range(length)], 0)
    of_weights = product(sums.transposed(), _rows(x)), product(sums.transposed(), old_hidden)
    of_bias = total(sums, 0)
    return product(sums, weights[0]), *of_weights, of_bias, of_bias, of_hidden, of_memory
