"""The methods of `np.random.Generator`, which draw exactly what NumPy's do."""

import math
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from trainer.envs.compiler.library import lists, shapes
from trainer.envs.compiler.obstacles import Obstacle, Stop
from trainer.envs.compiler.registry import replaces
from trainer.envs.compiler.translator import arrays, draws
from trainer.envs.compiler.translator import builtin_rules as rules

Generator = np.random.Generator


@replaces(np.random.default_rng)
def default_rng(seed: Any = None) -> Any:
    if seed is None:
        raise Obstacle(
            "this draws from a generator that has no seed",
            "Call super().reset(seed=seed) in reset, and draw from self.np_random.",
        )
    return seed if isinstance(seed, Generator) else draws.seeded(seed)


@replaces(seeding.np_random)
def np_random(seed: Any = None) -> Any:
    return default_rng(seed), seed


@replaces()
def _each(one: Any, dtype: Any, size: Any, *parameters: Any) -> Any:
    """`one(*parameters)`, or an array of such draws for a size or for arrays of parameters."""
    are_numbers = all(np.ndim(x) == 0 for x in parameters)
    if size is None and are_numbers:
        return one(*parameters)
    given = tuple(np.asarray(x) for x in parameters)
    found = arrays.empty(arrays.common_shape(*given) if size is None else size, dtype)
    given = tuple(np.broadcast_to(x, found.shape) for x in given)
    for position in np.ndindex(found.shape):
        found[position] = one(*[x[position] for x in given])
    return found


def _floats(generator: Any, name: str, size: Any, is_allowed: Any, *parameters: Any) -> Any:
    return _drawn(generator, name, float, size, is_allowed, *parameters)


def _drawn(generator: Any, name: str, kind: Any, size: Any, is_allowed: Any, *given: Any) -> Any:
    def one(*parameters: Any) -> Any:
        floats = [float(x) for x in parameters]
        if not is_allowed(*floats):
            raise ValueError("a parameter of the distribution is out of its range")
        return draws.draw(generator, name, kind, *floats)

    return _each(one, kind, size, *given)


def _standard(generator: Any, name: str, size: Any, dtype: Any) -> Any:
    if np.dtype(dtype) == np.float32:
        return _each(lambda: float(draws.draw(generator, name + "_f", np.float32)), dtype, size)
    if name == "standard_uniform":
        return _each(lambda: draws.next_double(generator), dtype, size)
    return _each(lambda: draws.draw(generator, name, float), dtype, size)


@replaces(Generator.random)
def random(self: Any, size: Any = None, dtype: Any = float) -> Any:
    return _standard(self, "standard_uniform", size, dtype)


@replaces(Generator.standard_normal)
def standard_normal(self: Any, size: Any = None, dtype: Any = float) -> Any:
    return _standard(self, "standard_normal", size, dtype)


@replaces(Generator.standard_exponential)
def standard_exponential(self: Any, size: Any = None, dtype: Any = float) -> Any:
    return _standard(self, "standard_exponential", size, dtype)


@replaces(Generator.uniform)
def uniform(self: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def one(low: Any, high: Any) -> float:
        span = float(high) - float(low)
        if not math.isfinite(span):
            raise OverflowError("high - low range exceeds valid bounds")
        if span < 0.0:
            raise ValueError("high - low < 0")
        return float(low) + span * draws.next_double(self)

    return _each(one, float, size, low, high)


def _with_location(name: str) -> None:
    @replaces(getattr(Generator, name))
    def method(self: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _floats(self, name, size, lambda _, scale: not scale < 0.0, loc, scale)


def _with_scale(name: str) -> None:
    @replaces(getattr(Generator, name))
    def method(self: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return _floats(self, name, size, lambda scale: not scale < 0.0, scale)


def _with_shape(name: str) -> None:
    @replaces(getattr(Generator, name))
    def method(self: Any, a: Any = None, size: Any = None, *, df: Any = None) -> Any:
        return _floats(self, name, size, lambda a: not a <= 0.0, a if df is None else df)


for _name in ("normal", "laplace", "logistic", "gumbel"):
    _with_location(_name)
for _name in ("exponential", "rayleigh"):
    _with_scale(_name)
for _name in ("weibull", "pareto", "power", "chisquare", "standard_t"):
    _with_shape(_name)


@replaces(Generator.lognormal)
def lognormal(self: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return _floats(self, "lognormal", size, lambda _, sigma: not sigma < 0.0, mean, sigma)


@replaces(Generator.gamma)
def gamma(self: Any, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _floats(self, "gamma", size, lambda a, b: not (a < 0.0 or b < 0.0), shape, scale)


@replaces(Generator.beta)
def beta(self: Any, a: Any, b: Any, size: Any = None) -> Any:
    return _floats(self, "beta", size, lambda a, b: not (a <= 0.0 or b <= 0.0), a, b)


@replaces(Generator.vonmises)
def vonmises(self: Any, mu: Any, kappa: Any, size: Any = None) -> Any:
    return _floats(self, "vonmises", size, lambda _, kappa: not kappa < 0.0, mu, kappa)


@replaces(Generator.triangular)
def triangular(self: Any, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
    def is_allowed(left: float, mode: float, right: float) -> bool:
        return left <= mode <= right and left < right

    return _floats(self, "triangular", size, is_allowed, left, mode, right)


@replaces(Generator.poisson)
def poisson(self: Any, lam: Any = 1.0, size: Any = None) -> Any:
    return _drawn(self, "poisson", int, size, lambda lam: 0.0 <= lam < 9e18, lam)


@replaces(Generator.geometric)
def geometric(self: Any, p: Any, size: Any = None) -> Any:
    return _drawn(self, "geometric", int, size, lambda p: 0.0 < p <= 1.0, p)


@replaces(Generator.negative_binomial)
def negative_binomial(self: Any, n: Any, p: Any, size: Any = None) -> Any:
    return _drawn(self, "negative_binomial", int, size, lambda n, p: n > 0.0 < p <= 1.0, n, p)


@replaces(Generator.binomial)
def binomial(self: Any, n: Any, p: Any, size: Any = None) -> Any:
    def one(n: Any, p: Any) -> int:
        if n < 0 or not 0.0 <= float(p) <= 1.0:
            raise ValueError("n < 0, or p is not between 0 and 1")
        return draws.draw(self, "binomial", int, float(p), int(n))

    return _each(one, int, size, n, p)


@replaces(Generator.multinomial)
def multinomial(self: Any, n: Any, pvals: Any) -> Any:
    chances = np.array(pvals, float)
    if chances.ndim != 1 or np.ndim(n):
        raise Obstacle("multinomial is compiled for one draw", "Write a loop.")
    is_allowed = np.all((chances >= 0.0) & (chances <= 1.0)) and chances[:-1].sum() <= 1.0 + 1e-12
    if n < 0 or len(chances) == 0 or not is_allowed:
        raise ValueError("n < 0, or pvals are not probabilities")
    found = np.zeros(len(chances), np.int64)
    draws.fill_multinomial(self, int(n), chances, found)
    return found


@replaces(Generator.dirichlet)
def dirichlet(self: Any, alpha: Any) -> Any:
    found = np.array(alpha, float)
    if not found.max() >= 0.1 or found.min() < 0.0:
        raise Stop(
            "dirichlet is compiled only where some alpha is at least 0.1, and none is negative"
        )
    for i, shape in enumerate(found):
        found[i] = draws.draw(self, "standard_gamma", float, float(shape))
    return found * (1.0 / sum(found))


@replaces(Generator.integers)
def integers(
    self: Any,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: Any = False,
) -> Any:
    if high is None:
        low, high = 0, low
    element = np.dtype(dtype)

    def span(low: Any, high: Any) -> int:
        largest = int(high) - (not endpoint)
        if int(low) > largest:
            raise ValueError("low >= high")
        smallest_held = 0 if element.kind == "b" else np.iinfo(element).min
        largest_held = 1 if element.kind == "b" else np.iinfo(element).max
        if int(low) < smallest_held or largest > largest_held:
            raise ValueError("a bound is out of range for the dtype")
        return largest - int(low)

    are_numbers = np.ndim(low) == 0 and np.ndim(high) == 0
    if element.itemsize >= 4:
        found = _each(
            lambda a, b: int(a) + draws.bounded(self, span(a, b)), element, size, low, high
        )
    elif are_numbers:  # Narrow numbers share one draw.
        found = arrays.empty(() if size is None else size, element)
        draws.fill_bounded(self, int(low), span(low, high), found)
    else:
        raise Obstacle("narrow integers are drawn between arrays", "Draw them without a dtype.")
    if size is not None or not are_numbers:
        return found
    return dtype(found) if dtype is int or dtype is bool else rules.cast(found, element)


@replaces(Generator.shuffle)
def shuffle(self: Any, x: Any) -> None:
    for i in reversed(range(1, len(x))):
        j = draws.draw(self, "interval", int, i)
        if isinstance(x, np.ndarray):
            x[i], x[j] = x[j].copy(), x[i].copy()
        else:
            x[i], x[j] = x[j], x[i]


@replaces(Generator.permutation)
def permutation(self: Any, x: Any) -> Any:
    found = shapes.positions(x) if isinstance(x, (int, np.integer)) else np.array(x)
    shuffle(self, found)
    return found


@replaces(Generator.choice)
def choice(self: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    is_count = isinstance(a, (int, np.integer))
    count = int(a) if is_count else len(a)
    if count <= 0 and (size is None or np.prod(size) != 0):
        raise ValueError("there is nothing to choose from")
    chances = None if p is None else _checked_chances(np.asarray(p), count)
    if not replace:
        places = _distinct(self, count, 1 if size is None else int(np.prod(size)), chances)
        found = int(places[0]) if size is None else places.reshape(size)
    elif chances is None:
        found = _each(lambda: draws.bounded(self, count - 1), np.int64, size)
    else:
        ends = _ends(chances)
        found = _each(lambda: lists.bisect_right(ends, draws.next_double(self)), np.int64, size)
    return found if is_count else _chosen(a, found)


@replaces()
def _chosen(options: Any, place: Any) -> Any:
    if isinstance(place, int) and not isinstance(options, np.ndarray):
        item = options[place]
        if not isinstance(item, (int, float, str, list, tuple, np.generic, np.ndarray)):
            return item  # from an array of objects
    chosen = np.asarray(options)[place]
    return chosen.copy() if isinstance(chosen, np.ndarray) else chosen


@replaces()
def _checked_chances(p: Any, count: int) -> Any:
    if p.shape != (count,):
        raise ValueError("a and p must have same size")
    chances = p.astype(float)
    tolerance = math.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
    if np.any(chances < 0.0) or not abs(chances.sum() - 1.0) <= tolerance:
        raise ValueError("probabilities are negative, or do not sum to 1")
    return chances


def _ends(chances: Any) -> Any:
    ends = np.cumsum(chances)
    return ends / ends[-1]


def _distinct(generator: Any, count: int, wanted: int, chances: Any) -> Any:
    """Positions without replacement, by whichever of its three methods NumPy would use."""
    if wanted > count:
        raise ValueError(
            "a sample of {} cannot be taken from {} without replacement", wanted, count
        )
    if chances is not None:
        return _distinct_by_chance(generator, wanted, chances)
    if count > 10_000 and wanted > count // 50:
        found = shapes.positions(count)
        _shuffle_from(generator, found, max(count - wanted, 1))
        return found[count - wanted :].copy()
    found = arrays.empty(wanted, np.int64)
    for i in range(wanted):  # Floyd's method
        last = count - wanted + i
        drawn = draws.bounded(generator, last)
        found[i] = last if any(earlier == drawn for earlier in found[:i]) else drawn
    _shuffle_from(generator, found, 1)
    return found


def _shuffle_from(generator: Any, found: Any, first: int) -> None:
    for i in reversed(range(first, len(found))):
        j = draws.bounded(generator, i)
        found[i], found[j] = found[j], found[i]


def _distinct_by_chance(generator: Any, wanted: int, chances: Any) -> Any:
    if np.count_nonzero(chances) < wanted:
        raise ValueError("fewer non-zero entries in p than size")
    found = arrays.empty(wanted, np.int64)
    filled = 0
    while filled < wanted:
        ends = _ends(chances)
        for _ in range(wanted - filled):
            place = lists.bisect_right(ends, draws.next_double(generator))
            if chances[place] > 0.0:
                found[filled], chances[place] = place, 0.0
                filled += 1
    return found
