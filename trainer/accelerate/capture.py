"""`Captured`: call a torch function through a replay where that is safe, eagerly otherwise."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from absl import logging

from trainer.accelerate import torch_internals
from trainer.accelerate.arguments import as_tensors, on_host, split
from trainer.accelerate.checking import MismatchError
from trainer.accelerate.compiler.splitting import Rows
from trainer.accelerate.generators import DRAWING
from trainer.accelerate.graph import UnsupportedError
from trainer.accelerate.observer import Observer, located
from trainer.accelerate.python_state.values import same
from trainer.accelerate.trace import Arguments, Trace
from trainer.accelerate.variant import Variant

_MAX_VARIANTS = 32
_FAILURES_IN_A_ROW = 4  # after which calls with such arguments are no longer traced
# Tracing must pay for itself. These are in replays, each of which saves about one eager call.
_COST_OF_TRACING, _COST_OF_COMPILING = 20, 80
_MAX_CREDIT = _MAX_VARIANTS * (_COST_OF_TRACING + _COST_OF_COMPILING)


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """How functions run. `enabled=False` is eager torch, the reference."""

    enabled: bool = True
    max_threads: int = 1
    device: str = "cpu"


class Captured:
    """A function of tensors, which is replayed while all that its Python read is unchanged.

    Arguments are nests of arrays, tensors and floats, which reach the function as tensors, and of
    anything else, which selects a variant, as do shapes. Tensors that the function reaches by
    other routes, such as parameters, are read and written where they are. Tensors come back as
    NumPy arrays, or as Python numbers if they have no axes.

    `rows` is the function's batch, if that is not among its arguments.
    """

    def __init__(
        self, fn: Callable[..., Any], name: str, accelerator: Accelerator, rows: Rows | None = None
    ) -> None:
        self.name = name
        self.fallback: str | None = None  # why calls run eagerly although acceleration is on
        self.replays = 0
        self._fn = fn
        self._rows = rows
        self._accelerator = accelerator
        self._is_eager = not accelerator.enabled
        self._variants: dict[Any, list[Variant]] = {}  # by arguments; the latest used is first
        self._latest: Variant | None = None  # which served the latest call
        self._failures: collections.Counter[Any] = collections.Counter()
        self._calls_at_trace: dict[Any, int] = {}  # by arguments: those that variants had made
        self._causes: set[str] = set()  # of failures so far
        self._spent = 0  # on tracing and compiling, in replays
        self._data: dict[str, Any] = {}  # numbers and containers of them, as last seen, by path
        self._changing: set[str] = set()
        self._replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._alternating: set[str] = set()  # places whose old objects have come back
        if accelerator.enabled and not accelerator.device.startswith(("cpu", "cuda")):
            self._stop_replaying(f"replay serves the CPU and CUDA, not {accelerator.device}")
        elif accelerator.enabled and torch_internals.missing:
            self._stop_replaying(f"torch {torch.__version__} lacks {torch_internals.missing[0]}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_eager or (Observer.current and self._is_nested()):
            return self._call_eagerly((args, kwargs))
        data: list[Any] = []
        key = split((args, kwargs) if kwargs else args, data) if args or kwargs else ()
        variants = self._variants.get(key, [])
        self._latest = None
        for variant in variants:
            is_due = variant.calls + 1 == variant.next_check
            numbers = variant.run_script(not is_due)
            if type(numbers) is tuple:
                if variant is not variants[0]:
                    variants.sort(key=lambda other: other is not variant)
                self._latest = variant
                variant.fill(data)
                if is_due:
                    return self._check(variant, key)
                self.replays += 1
                return variant.finish(numbers)
        if self._failures[key] >= _FAILURES_IN_A_ROW:
            return self._call_eagerly((args, kwargs))
        with DRAWING:  # Another thread's tracing, which holds it, makes guards fail for a moment.
            if any(type(variant.run_script(False)) is tuple for variant in variants):
                return self(*args, **kwargs)
            return self._trace(key, (args, kwargs))

    def again(self) -> Any:
        """A call without arguments, by one who knows that no module has changed since the last."""
        variants = self._variants.get(())
        if not variants or (variant := variants[0]).ran_users_code or variant.has_actions:
            return self()
        if variant.calls + 1 == variant.next_check or () in self._failures:
            return self()
        self.replays += 1
        return variant.finish(())

    def replayable(self) -> Variant | None:
        """The variant that served the latest call, if it would again and `is_uniform`.

        The caller may do the tensor work of its `unchecked_calls` by other means, and `count` them.
        """
        variant = self._latest
        if variant is None or not variant.is_uniform or self._is_eager or Observer.current:
            return None
        return variant if type(variant.run_script(False)) is tuple else None

    def count(self, variant: Variant, calls: int) -> None:
        """Take note of calls whose work was done elsewhere."""
        variant.calls += calls
        self.replays += calls

    def summary(self) -> str:
        """One line on how the calls so far have run."""
        variants = self._all_variants()
        if not self._accelerator.enabled:
            return f"{self.name}: eager torch, because accelerate is off"
        if not variants:
            cause = self.fallback or min(self._causes, default=None)
            return f"{self.name}: " + (f"eager torch: {cause}" if cause else "not called")
        text = f"{self.name}: compiled" + f", in {len(variants)} variants" * (len(variants) > 1)
        runs = [variant.replay.run for variant in variants]
        if in_torch := sorted({name for run in runs for name in getattr(run, "torch_calls", ())}):
            text += f", calling torch for {', '.join(in_torch)}"
        return text + f"; eager torch on some calls: {self.fallback}" * bool(self.fallback)

    def listing(self) -> str:
        """Each variant's guards, its effects in Python, and its compiled steps."""
        return "\n\n".join(
            f"{self.name}, variant {number}\n{variant.listing()}"
            for number, variant in enumerate(self._all_variants(), 1)
        )

    def _all_variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]

    def _is_nested(self) -> bool:
        """Whether another captured function is being traced, and is the caller."""
        outer = Observer.current
        if outer is not None and outer.is_on:
            outer.refuse(
                f"it calls {self.name}, which is accelerated itself and returns arrays (call the "
                "method of tensors directly)"
            )
        return outer is not None and outer.is_own_thread()

    def _call_eagerly(self, arguments: Arguments) -> Any:
        args, kwargs = as_tensors(arguments, self._accelerator.device)
        with DRAWING if self._accelerator.enabled else contextlib.nullcontext():
            return on_host(self._fn(*args, **kwargs))

    def _trace(self, key: Any, given: Arguments) -> Any:
        """Make a call for which no variant fits, and make a variant of it if that can be done."""
        cause = self._cause_of_miss(key)
        self._forget_failures_if_replayed(key)
        self._spent = max(self._spent, self.replays) + _COST_OF_TRACING
        if self._spent + _COST_OF_COMPILING - self.replays > _MAX_CREDIT:
            self._stop_replaying(cause if not self.fallback else self.fallback)
            return self._call_eagerly(given)

        arguments = as_tensors(given, self._accelerator.device)
        trace = Trace(self._fn, arguments, self._accelerator.device)
        self._drop_replaced(key, trace)
        if obstacle := trace.observer.obstacle:
            may_pass = trace.observer.is_replacement and obstacle not in self._causes
            return self._let_stand(trace, key, obstacle, may_pass)
        setup = trace.observer.setup
        if setup and not trace.keep_what_it_set_up():
            return self._let_stand(trace, key, setup, may_pass=True)
        if not setup:
            trace = self._with_changing_numbers(trace, arguments)
        if trace.observer.obstacle:
            return self._let_stand(trace, key, trace.observer.obstacle)

        self._spent += _COST_OF_COMPILING
        try:
            variant = Variant(trace, arguments, self._accelerator.max_threads, self._rows)
        except Exception as error:  # from LLVM, or from any of torch's operators
            self._failures[key] = _FAILURES_IN_A_ROW
            return self._let_stand(trace, key, _explained(error, trace, call=1))
        if setup:  # It is replayed this once, to round as the calls do that find all set up.
            self._count_failure(key, setup, may_pass=True)
        else:
            self._failures.pop(key, None)
            self._add(key, variant)
        return variant.first_result

    def _with_changing_numbers(self, first: Trace, arguments: Arguments) -> Trace:
        """The traced call made again, with symbols for the numbers that are known to change."""
        data = first.state.data
        self._changing |= first.state.assigned
        self._changing |= {path for path, x in data.items() if not same(self._data.get(path, x), x)}
        self._data |= data
        steps_a_scheduler = bool(first.schedulers.results)
        if not steps_a_scheduler and self._changing.isdisjoint(data):
            return first

        device, summary = self._accelerator.device, first.summary()
        first.undo()
        trial = Trace(self._fn, arguments, device, first, self._changing)
        if not trial.observer.obstacle and not trial.observer.setup and trial.summary() == summary:
            return trial
        trial.undo()
        plain = Trace(self._fn, arguments, device, first)
        if steps_a_scheduler:  # What it read after the step has no guard.
            reason = "it uses a scheduler's numbers in a way that cannot be followed"
            plain.observer.obstacle = trial.observer.obstacle or reason
        return plain

    def _check(self, variant: Variant, key: Any) -> Any:
        """Make a call both in Python and by its variant."""
        with DRAWING:
            variant.replay.release_memory()
            trace = Trace(self._fn, variant.arguments, self._accelerator.device)
            problem = trace.observer.obstacle or trace.observer.setup
            try:
                if not problem:
                    return variant.check(trace)
            except Exception as error:
                problem = _explained(error, trace, variant.calls)
            self._stop_replaying(problem)
            return on_host(trace.recording.returned)

    def _forget_failures_if_replayed(self, key: Any) -> None:
        """A replay since the last trace ends a row of failures."""
        calls = sum(variant.calls for variant in self._variants.get(key, ()))
        if calls > self._calls_at_trace.get(key, 0):
            self._failures.pop(key, None)
        self._calls_at_trace[key] = calls

    def _cause_of_miss(self, key: Any) -> str:
        """What to blame, should this turn out to be one miss too many."""
        for variant in self._variants.get(key, ())[:1]:
            failure: Any = variant.run_script(False)
            return f"{variant.script.subject_of(failure)} keeps changing"
        return "the shape of an argument, or an integer argument, keeps changing"

    def _drop_replaced(self, key: Any, trace: Trace) -> None:
        """Forget variants that hold an object which has been replaced, such as an old optimiser.

        Once a replaced object is seen to come back to its place, they are kept.
        """
        now = trace.state.object_at
        self._alternating |= {place for place, x in now.items() if id(x) in self._replaced}
        for variant in list(self._variants.get(key, ())):
            for place, old in variant.object_at.items():
                if now.get(place, old) is not old and place not in self._alternating:
                    with contextlib.suppress(TypeError):  # it cannot be referred to weakly
                        self._replaced[id(old)] = old
                    self._variants[key].remove(variant)
                    break

    def _add(self, key: Any, variant: Variant) -> None:
        self._variants[key] = [variant, *self._variants.pop(key, ())]
        if len(self._all_variants()) > _MAX_VARIANTS:
            crowded = max(self._variants, key=lambda key: len(self._variants[key]))
            self._variants[crowded].pop()
        self._variants = {key: found for key, found in self._variants.items() if found}

    def _let_stand(self, trace: Trace, key: Any, cause: str, may_pass: bool = False) -> Any:
        """Let a traced run be the call, as eager torch's."""
        self._count_failure(key, cause, may_pass)
        return on_host(trace.recording.returned)

    def _count_failure(self, key: Any, cause: str, may_pass: bool) -> None:
        """A cause that may pass, such as an optimiser's first step, is told only if it does not."""
        self._failures[key] += 1
        self._causes.add(cause)
        is_lasting = self._failures[key] >= _FAILURES_IN_A_ROW
        if is_lasting:
            self._variants.pop(key, None)
        if (is_lasting or not may_pass) and not self.fallback:
            self._warn(cause, "on some calls" if self._variants else "")

    def _stop_replaying(self, cause: str) -> None:
        self._is_eager = True
        self._variants.clear()
        self._latest = None
        self._warn(cause, "from now on" if self.fallback else "")

    def _warn(self, cause: str, when: str) -> None:
        self.fallback = cause
        how = f"eager torch {when}".strip()
        logging.warning("%s runs in %s, which is slower: %s.", self.name, how, cause)


def _explained(error: Exception, trace: Trace, call: int) -> str:
    """Why a traced call's replay cannot be used."""
    if isinstance(error, MismatchError):
        return f"at call {call:,} its replay differs from eager torch {error}"
    if not isinstance(error, UnsupportedError):
        return f"its graph could not be run ({type(error).__name__}: {error})"
    calls = zip(trace.recording.calls, trace.recording.lines, strict=True)
    line = next((line for call, line in calls if str(call.op) in str(error)), "")
    advice = "keep shapes fixed, and mask with torch.where"
    if not any(name in str(error) for name in ("index", "nonzero", "masked_select", "unique")):
        advice = "write it with other operators, or compute it before the call"
    return located(f"replay does not support {error} ({advice})", line)
