"""Random draws. A generator is PCG64's state on the heap, and NumPy's own C code draws from it."""

import numpy as np

from trainer.envs.compiler import numpy_code
from trainer.envs.compiler.registry import primitive
from trainer.envs.compiler.translator import arrays, containers, numbers, sequences
from trainer.envs.compiler.translator.context import Context
from trainer.envs.compiler.types import CONTENT, GENERATOR_SIZE, WORD, Number, Value, known

_BINOMIAL_SIZE = 256  # at least that of binomial_t, a cache that may start empty


def _state(ctx: Context, generator: Value) -> str:
    return ctx.code.at(containers.changed(ctx, generator).words[0], CONTENT)


def _call(ctx: Context, result: str, name: str, generator: Value, *arguments: str) -> str:
    """Call one of NumPy's distributions, with a bitgen_t for the generator."""
    table = ctx.code.scratch(5 * WORD)
    entries = (
        _state(ctx, generator),
        "@own.next64",
        "@own.next32",
        "@own.next_double",
        "@own.next64",
    )
    for place, entry in enumerate(entries):
        ctx.code.write("ptr", entry, table, WORD * place)
    ctx.found.addresses[f"numpy.{name}"] = numpy_code.distribution(f"random_{name}")
    return ctx.code.call(result, f"numpy.{name}", f"ptr {table}", *arguments)


def _empty_cache(ctx: Context) -> str:
    cache = ctx.code.scratch(_BINOMIAL_SIZE)
    ctx.code.clear_bytes(cache, _BINOMIAL_SIZE)
    return f"ptr {cache}"


@primitive()
def seeded(ctx: Context, seed: Value) -> Value:
    """`np.random.default_rng(seed)`."""
    number = sequences.index_of(ctx, seed)
    ctx.require(ctx.code.compare("sge", number, 0), ValueError, "the seed is negative")
    block = ctx.allocate(GENERATOR_SIZE)
    ctx.code.call("void", "own.seed", f"ptr {ctx.code.at(block, CONTENT)}", f"i64 {number}")
    return Value(ctx.facts.heap(np.random.Generator, ctx.site()), (block,))


@primitive()
def episode_seed(ctx: Context, seed: Value, env: Value, episode: Value) -> Value:
    """`derive_seed` of three numbers."""
    parts = (f"i64 {sequences.index_of(ctx, part)}" for part in (seed, env, episode))
    return numbers.integer(ctx.code.call("i64", "own.derive_seed", *parts))


@primitive()
def next_double(ctx: Context, generator: Value) -> Value:
    found = ctx.code.call("double", "own.next_double", f"ptr {_state(ctx, generator)}")
    return Value(Number(float), (found,))


@primitive()
def draw(ctx: Context, generator: Value, name: Value, kind: Value, *parameters: Value) -> Value:
    """One int, float or float32 of a distribution. Its parameters are ints and floats, as in C."""
    given = [ctx.materialize(parameter) for parameter in parameters]
    arguments = [f"{'double' if x.type.is_float else 'i64'} {x.words[0]}" for x in given]
    if name == known("binomial"):
        arguments.append(_empty_cache(ctx))
    word = numbers.llvm_type(np.dtype(kind.type.value))
    found = _call(ctx, word, name.type.value, generator, *arguments)
    if word == "float":
        found = ctx.code.get(f"fpext float {found} to double")
    return Value(Number(kind.type.value), (found,))


@primitive()
def bounded(ctx: Context, generator: Value, largest: Value) -> Value:
    """A whole number from 0 to `largest`, as `integers` draws it."""
    arguments = "i64 0", f"i64 {sequences.index_of(ctx, largest)}", "i64 0", "i32 0"
    return numbers.integer(_call(ctx, "i64", "bounded_uint64", generator, *arguments))


@primitive()
def fill_bounded(ctx: Context, generator: Value, low: Value, span: Value, out: Value) -> None:
    """Fill a new array with whole numbers from `low` to `low + span`."""
    code, view = ctx.code, arrays.view_of(ctx, out)
    bits = 8 * view.dtype.itemsize
    bounds = [f"i64 {sequences.index_of(ctx, x)}" for x in (low, span)]
    if bits < 64:  # C passes a narrow number in 32 bits
        masked = (code.get(f"and {bound}, {2**bits - 1}") for bound in bounds)
        bounds = [f"i32 {code.get(f'trunc i64 {word} to i32')}" for word in masked]
    name = "bounded_bool_fill" if view.dtype.kind == "b" else f"bounded_uint{bits}_fill"
    count = f"i64 {code.product(view.shape)}"
    _call(ctx, "void", name, generator, *bounds, count, "i32 0", f"ptr {view.data}")


@primitive()
def fill_multinomial(ctx: Context, generator: Value, n: Value, chances: Value, out: Value) -> None:
    given, counts = arrays.view_of(ctx, chances), arrays.view_of(ctx, out)
    arguments = f"i64 {sequences.index_of(ctx, n)}", f"ptr {counts.data}", f"ptr {given.data}"
    size = f"i64 {given.shape[0]}"
    _call(ctx, "void", "multinomial", generator, *arguments, size, _empty_cache(ctx))
