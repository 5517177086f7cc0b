"""Put an algorithm's source together from random pieces."""

import dataclasses
import random
import re
import textwrap

from benchmarks.differential import parts
from benchmarks.differential.parts import Piece

CALLS = 15  # Checks land on a variant's calls 1, 4 and 16, so most of these go unchecked.
_SHARE_THAT_MAY_FALL_BACK = 0.25

_MODULE = """\
import argparse, collections, contextvars, ctypes, dataclasses, enum, functools, io, itertools
import math, operator, os, pickle, random, types, weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

import trainer

{module}


class Generated(trainer.OffPolicy):
    hidden_sizes = ()
{body}

    def build(self):
        self.policy = {policy}
        self.layer = next(x for x in self.policy.modules() if isinstance(x, nn.Linear))
        self.trained = list(self.policy.parameters())
        self.register_buffer("marks", torch.zeros(()))
{build}

    def learn_from(self, batch, clock):
        n = clock.gradient_steps + 1
{before}
        metrics = self.update(batch)
{after}
        return metrics

    def update(self, batch):
        (x,), out = batch.obs.values(), {{}}
        q = self.policy({input}).flatten(1)
        loss = (q - batch.reward[:, None]).square().mean()
{loss}
        out["loss"] = loss
{step}
        return out

    def shown(self):
        return [{shown}]
"""
_INDENTS = {"module": 0, "body": 4, "build": 8, "before": 8, "loss": 8, "step": 8, "after": 8}


@dataclasses.dataclass
class Program:
    """The source of a module with an algorithm called `Generated`."""

    source: str
    compiles: bool  # whether it must run without a fallback


def generate(seed: int) -> Program:
    """An algorithm with an optimiser, and one to three ways of keeping state."""
    rng = random.Random(seed)
    may_fall_back = rng.random() < _SHARE_THAT_MAY_FALL_BACK
    pieces = _optimizer(rng)
    wanted = len(pieces) + rng.choice([1, 1, 1, 2, 2, 3])
    while len(pieces) < wanted:
        if rng.random() < 0.55:
            choices = [list(table) for table in (parts.HOLDERS, parts.USES, parts.CHANGES)]
            holder, use, change = map(rng.choice, choices)
            piece = number(holder, use, change, start=rng.choice(["1", "1.0", "0.5"]))
            if not piece.compiles and piece.before and parts.CHANGES[change][2]:
                continue  # Every call would be traced, and none replayed.
        else:
            piece = rng.choice(list(parts.OTHERS.values()))
        if piece.compiles or may_fall_back:
            pieces.append(piece)
    return assemble(pieces, rng, has_full_policy=rng.random() < 0.1)


def descent_by_hand() -> Piece:
    """No optimiser, which is the quickest to trace."""
    step = """
live = [p for p in self.trained if p.requires_grad]
for p, gradient in zip(live, torch.autograd.grad(loss, live)):
    p.data.sub_(gradient, alpha=0.02)
"""
    return Piece(step=step)


def flat_optimizer() -> Piece:
    """The trainer's own."""
    build = "self.optimizer = trainer.Optimizer(self.trained, 0.02, eps=1e-3)"
    return Piece(build=build, step="self.optimizer.step(loss)")


def number(holder_name: str, use_name: str, change_name: str, start: str = "1.0") -> Piece:
    """A number that is kept, used and changed in the ways of these names."""
    holder = parts.HOLDERS[holder_name]
    use, use_follows = parts.USES[use_name]
    outside, inside, is_frequent = parts.CHANGES[change_name]
    write = holder.write or f"{holder.read} = VALUE"

    def filled(text: str) -> str:
        text = re.sub(r"PUT\((.*)\)", lambda found: write.replace("VALUE", found[1]), text)
        return re.sub(r"\bW\b(?!@)", lambda _: holder.read, text).replace("START", start)

    follows = holder.follows_inside if inside else holder.follows_outside or not is_frequent
    # Eager torch takes no np.float32 in these two places, and both sides must then raise alike.
    raises = change_name == "to NumPy's" and use_name in ("distribution", "assignment")
    return Piece(
        module=filled(holder.module),
        body=filled(holder.body),
        build=filled(holder.build),
        before=filled(outside),
        loss=f"w = {filled('W')}\n{re.sub(r'(?<![A-Z])W(?![A-Z@])', 'w', use)}\n{filled(inside)}",
        shown=filled("W"),
        compiles=follows and (use_follows or not is_frequent) and not raises,
    )


def assemble(pieces: list[Piece], rng: random.Random, has_full_policy: bool = False) -> Program:
    """The pieces in one module, each with names and times of its own.

    The policy is the trainer's, or else one linear layer, which is quicker to trace.
    """
    sections: dict[str, list[str]] = {name: [] for name in [*_INDENTS, "shown"]}
    for suffix, piece in enumerate(pieces):
        early, late = rng.choice([2, 3, 5, 6, 7]), rng.choice([9, 10, 11, 13, 14])
        for name, texts in sections.items():
            text = re.sub("@@?", lambda at, n=suffix: at[0][1:] or f"_{n}", getattr(piece, name))  # type: ignore[misc]
            text = text.replace("EARLY", str(early)).replace("LATE", str(late))
            texts.append(textwrap.indent(text.strip(), " " * _INDENTS.get(name, 0)))
    joined = {name: "\n".join(filter(None, texts)) for name, texts in sections.items()}
    joined["shown"] = ", ".join(sections["shown"])
    joined["policy"] = 'self.make_policy("q")' if has_full_policy else "nn.Linear(3, 2)"
    joined["input"] = "batch.obs" if has_full_policy else "x"
    return Program(_MODULE.format(**joined), all(piece.compiles for piece in pieces))


def _optimizer(rng: random.Random) -> list[Piece]:
    """Three optimisers in ten are made anew in the middle of the run."""
    kind = rng.choices(["by hand", "the trainer's", "torch's"], [78, 7, 15])[0]
    if kind == "by hand":
        return [descent_by_hand()]
    if kind == "the trainer's":
        pieces = [flat_optimizer()]
    else:
        step = rng.choice(list(parts.STEPS.values()))
        pieces = [Piece(build=f"self.optimizer = optim.{rng.choice(parts.TORCH_OPTIMIZERS)}"), step]
        if rng.random() < 0.5:
            place = rng.choice(["step", "after"])
            scheduler = Piece(
                build=f"self.scheduler = lr_scheduler.{rng.choice(parts.SCHEDULERS)}",
                shown="self.scheduler.last_epoch, self.optimizer.param_groups[0]['lr']",
            )
            stepping = dataclasses.replace(scheduler, **{place: "self.scheduler.step()"})  # type: ignore[arg-type]
            pieces += [stepping, Piece(step="out['rate'] = self.scheduler.get_last_lr()[0]")]
    if rng.random() < 0.3:
        builds = "\n".join(piece.build for piece in pieces if "optim" in piece.build.lower())
        pieces.append(Piece(before="if n == LATE:\n" + textwrap.indent(builds, "    ")))
    return pieces
