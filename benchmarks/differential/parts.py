"""The pieces of source from which algorithms are put together.

In a piece, `@` becomes a suffix of its own, and `EARLY` and `LATE` become numbers of calls.
Outside `update`, `n` counts the calls. Inside it, `x` is the observation, `q` the network's output,
`loss` the loss, and `out` the dict that is returned.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Piece:
    """Source for each part of an algorithm's module."""

    module: str = ""
    body: str = ""  # of the class
    build: str = ""
    before: str = ""  # each call, outside `update`
    loss: str = ""  # in `update`, before the optimiser's step
    step: str = ""  # in `update`: the step, or what follows it
    after: str = ""  # each call, outside `update`
    shown: str = "None"  # an expression for the state that must equal eager's
    compiles: bool = True  # whether every call must go without a fallback


@dataclasses.dataclass(frozen=True)
class Holder:
    """A way to keep a number. It starts at `START`, and `write` sets it to `VALUE`."""

    read: str
    module: str = ""
    body: str = ""
    build: str = ""
    write: str = ""  # by default, an assignment to `read`
    follows_outside: bool = True  # whether it may change before every call, and stay compiled
    follows_inside: bool = True  # whether `update` may change it, and stay compiled


def _replaced(read: str, make: str, target: str, module: str = "", follows: bool = True) -> Holder:
    """A holder that is made anew for each value."""
    first, write = f"{target} = {make.format('START')}", f"{target} = {make.format('VALUE')}"
    return Holder(read, module, "", first, write, follows, follows_inside=False)


_BOX = "class Box@:\n    w = START"
_CLOSURE = """
def make@():
    w = START
    def get():
        return w
    def put(value):
        nonlocal w
        w = value
    return get, put
"""
_PROPERTY = """
class Box@:
    def __init__(self):
        self._w = START
    @@property
    def w(self):
        return self._w
    @@w.setter
    def w(self, value):
        self._w = value
"""
_ATTRIBUTE_DICT = """
class Box@(dict):
    def __getattr__(self, name):
        return self[name]
    def __setattr__(self, name, value):
        self[name] = value
"""
_DATACLASS = "@@dataclasses.dataclass({})\nclass Box@:\n    w: float = START"
_OWN = "self.h@ = Box@()"

HOLDERS = {
    "attribute": Holder("self.w@", build="self.w@ = START"),
    "dict": Holder("self.h@['w']", build="self.h@ = {'other': 'text', 'w': START}"),
    "dict.get": Holder(
        "self.h@.get('w', START)", build="self.h@ = {}", write="self.h@['w'] = VALUE"
    ),
    "list": Holder("self.h@[-1]", build="self.h@ = [0.0, START]"),
    "nested": Holder("self.h@['a'][0]['w']", build="self.h@ = {'a': [{'w': START}]}"),
    "deque": Holder(
        "self.h@[-1]",
        build="self.h@ = collections.deque([START] * 2, 2)",
        write="self.h@.append(VALUE)",
    ),
    "defaultdict": Holder("self.h@['w']", build="self.h@ = collections.defaultdict(lambda: START)"),
    "OrderedDict": Holder("self.h@['w']", build="self.h@ = collections.OrderedDict(w=START)"),
    "SimpleNamespace": Holder("self.h@.w", build="self.h@ = types.SimpleNamespace(w=START)"),
    "argparse": Holder("ARGS@.w", "ARGS@ = argparse.Namespace(w=START, name='run')"),
    "class default": Holder("self.h@.w", _BOX, build=_OWN),
    "class": Holder("Box@.w", _BOX),
    "class, by an instance": Holder("self.h@.w", _BOX, "", _OWN, "Box@.w = VALUE"),
    "class, by a new instance": Holder("Box@().w", _BOX, write="Box@.w = VALUE"),
    "base class": Holder("Sub@.w", _BOX + "\nclass Sub@(Box@):\n    pass", write="Box@.w = VALUE"),
    "own class": Holder("type(self).w@", body="w@ = START"),
    "dataclass": Holder("self.h@.w", _DATACLASS.format(""), build=_OWN),
    "slots": Holder("self.h@.w", _DATACLASS.format("slots=True"), build=_OWN),
    "frozen": Holder(
        "self.h@.w",
        _DATACLASS.format("frozen=True"),
        build=_OWN,
        write="object.__setattr__(self.h@, 'w', VALUE)",
    ),
    "property": Holder("self.h@.w", _PROPERTY, build=_OWN),
    "attribute dict": Holder("self.h@.w", _ATTRIBUTE_DICT, build="self.h@ = Box@(w=START)"),
    "global": Holder(
        "W@", "W@ = START\ndef put@(value):\n    global W@\n    W@ = value", write="put@(VALUE)"
    ),
    "global dict": Holder("H@['w']", "H@ = {'w': START}"),
    "module": Holder("h@.w", "h@ = types.ModuleType('settings')\nh@.w = START"),
    "closure": Holder(
        "self.get@()", _CLOSURE, "", "self.get@, self.put@ = make@()", "self.put@(VALUE)"
    ),
    "function attribute": Holder("f@.w", "def f@():\n    pass\nf@.w = START"),
    "default argument": Holder("f@()[0]", "def f@(h=[START]):\n    return h"),
    "partial": Holder(
        "self.f@()",
        build="self.f@ = functools.partial(lambda w: w, w=START)",
        write="self.f@.keywords['w'] = VALUE",
    ),
    "getattr": Holder("getattr(self, 'w' + '@', START)", write="setattr(self, 'w' + '@', VALUE)"),
    "attrgetter": Holder(
        "operator.attrgetter('h@.w')(self)", _BOX, build=_OWN, write="self.h@.w = VALUE"
    ),
    "vars": Holder("vars(self.h@)['w']", build="self.h@ = argparse.Namespace(w=START)"),
    "alias": Holder(
        "self.a@['w']", build="self.a@ = self.b@ = {'w': START}", write="self.b@['w'] = VALUE"
    ),
    "weakref": Holder("self.r@().w", _BOX, build=_OWN + "\nself.r@ = weakref.ref(self.h@)"),
    "layer": Holder("self.layer.w@", build="self.layer.w@ = START"),
    "parameter": Holder("self.layer.weight.w@", build="self.layer.weight.w@ = START"),
    "array": Holder(
        "self.h@[1].item()",
        build="self.h@ = np.full(2, START, float)",
        write="self.h@[1] = VALUE",
        follows_outside=False,
        follows_inside=False,
    ),
    "text": _replaced("float(self.h@)", "repr(float({}))", "self.h@", follows=False),
    "set": _replaced("max(self.h@)", "{{{}}}", "self.h@", follows=False),
    "environment": _replaced(
        "float(os.environ[__name__ + '@'])",
        "repr(float({}))",
        "os.environ[__name__ + '@']",
        follows=False,
    ),
    "new tuple": _replaced("self.h@[1]", "(0.0, {})", "self.h@"),
    "new list": _replaced("sum(self.h@)", "[0.0, {}]", "self.h@"),
    "new dict": _replaced("self.h@['w']", "{{'w': {}}}", "self.h@"),
    "new named tuple": _replaced(
        "self.h@.w", "Box@({})", "self.h@", "Box@ = collections.namedtuple('Box', 'w')"
    ),
    "new object": _replaced("self.h@.w", "Box@({})", "self.h@", _DATACLASS.format(""), False),
}

# What `update` does with a number W, and whether W may then change on every call and stay compiled.
USES = {
    "factor": ("loss = loss * W", True),
    "first factor": ("loss = loss + W * q.mean()", True),
    "arithmetic": ("loss = loss + q.mean() * (1 - W / 7) ** 2", True),
    "branch": ("if W > 1.6:\n    loss = loss + q.mean()", True),
    "period": ("if W % 3 < 1:\n    self.marks.add_(1)", True),
    "extremes": ("loss = loss * max(0.7, min(W, 2.2))", True),
    "math": ("loss = loss * (2 + math.cos(W))", True),
    "numpy": ("loss = loss * float(np.exp(-0.1 * W))", True),
    "conversions": ("loss = loss * float(int(W) + 1) / 3", True),
    "interp": ("loss = loss * float(np.interp(W, [0, 4], [1, 0.2]))", True),
    "distribution": (
        "out['density@'] = torch.distributions.Normal(x, W).log_prob(x + 1).sum()",
        True,
    ),
    "where": ("out['chosen@'] = x.double().where(x > 0, W).sum()", True),
    "metric": ("out['number@'] = W", True),
    "clamp": ("out['clamped@'] = (4 * x).clamp(-W, W).sum()", True),
    "comparison": ("out['above@'] = (3 * x > W).float().mean()", True),
    "alpha": ("self.marks.add_(x.mean(), alpha=W)", True),
    "lerp": ("self.marks.lerp_(x.mean(), W / 40)", True),
    "power": ("out['power@'] = (x.abs() + 1).pow(W / 9 + 0.01).mean()", True),
    "tensor": ("out['tensor@'] = torch.tensor(W) + torch.full((2,), W).sum()", True),
    "assignment": ("y = x.clone()\ny[0] = W\nout['assigned@'] = y.sum()", True),
    "isinstance": ("loss = loss * (W if isinstance(W, float) else 0.3)", True),
    "type": ("loss = loss * (W if type(W) is float else 0.3)", True),
    "loop": ("for _ in range(int(W) % 3):\n    loss = loss * 0.9", True),
    "index": ("out['entry@'] = x[int(W) % 4].sum()", True),
    "key": ("loss = loss * {1: 0.5, 2: 0.8}.get(W, 1.0)", False),
    "text": ("loss = loss * len(f'{W}') / 9", False),
    "exception": (
        "try:\n    loss = loss * min(1 / (W - 2), 1)\nexcept ZeroDivisionError:\n    pass",
        False,
    ),
}

# How a number W changes: outside `update`, inside it, and whether on most calls.
CHANGES = {
    "once": ("if n == EARLY:\n    PUT(2)", "", False),
    "there and back": ("PUT(2.5 if EARLY <= n < LATE else START)", "", False),
    "for one call": ("PUT(3.0 if n == LATE else START)", "", False),
    "by a hair": ("if n == LATE:\n    PUT(W * 1.01)", "", False),
    "to NumPy's": ("if n == EARLY:\n    PUT(np.float32(1.75))", "", False),
    "annealed": ("PUT(3 - n / 9)", "", True),
    "counted": ("", "PUT(W + 1)", True),
    "decayed": ("", "PUT(W * 0.9 + 0.3)", True),
    "wrapped": ("", "PUT(1 if W > 3 else W + 1)", True),
    "consumed": ("if n in (EARLY, LATE):\n    PUT(2.5)", "PUT(START)", False),
    "both": ("if n == LATE:\n    PUT(0.25)", "PUT(W + 0.5)", True),
}


def _between(start: str, end: str) -> str:
    return f"if n == EARLY:\n    {start}\nif n == LATE:\n    {end}"


def _hook(register: str) -> Piece:
    return Piece(before=_between(f"self.hook@ = {register}", "self.hook@.remove()"))


def _read(expression: str) -> Piece:
    """A tensor's value that reaches Python."""
    return Piece(loss=f"t = x.detach().abs().mean()\nloss = loss * ({expression})", compiles=False)


def _rarely(statement: str, **others: str) -> Piece:
    """Something that no replay can do, on two calls."""
    loss = f"if self.due@:\n    {statement}"
    return Piece(before="self.due@ = n in (EARLY, LATE)", loss=loss, compiles=False, **others)


_FUNCTION = """
H@ = {'w': 1.0}
class Scale@(torch.autograd.Function):
    @@staticmethod
    def forward(ctx, x):
        return x.clone()
    @@staticmethod
    def backward(ctx, g):
        return g * FACTOR
"""
_LAZY = """
class Box@:
    @@functools.cached_property
    def mask(self):
        return torch.arange(2.0) + 1
"""
_WARM_UP = """
class Warm@(lr_scheduler.LRScheduler):
    def get_lr(self):
        self.is_warm = self.last_epoch >= LATE
        return self.base_lrs
"""
_EXTRA = "loss = loss + q.mean() * "

OTHERS = {
    "flag": Piece(before="self.on@ = EARLY <= n < LATE", loss=_EXTRA + "self.on@"),
    "None": Piece(
        before="self.w@ = 0.5 if n == EARLY else None",
        loss="if self.w@ is not None:\n    " + _EXTRA + "self.w@",
    ),
    "hasattr": Piece(
        before=_between("self.on@ = 1", "del self.on@"), loss=_EXTRA + "hasattr(self, 'on@')"
    ),
    "class hasattr": Piece(
        module="class Box@:\n    pass",
        before=_between("Box@.on = 1", "del Box@.on"),
        loss=_EXTRA + "hasattr(Box@, 'on')",
    ),
    "membership": Piece(
        build="self.h@ = {'a'}",
        before=_between("self.h@.add('b')", "self.h@.remove('b')"),
        loss=_EXTRA + "('b' in self.h@)",
    ),
    "length": Piece(
        build="self.h@ = [1]",
        before=_between("self.h@.append(1)", "self.h@.clear()"),
        loss=_EXTRA + "len(self.h@)",
    ),
    "order": Piece(
        build="self.h@ = {'a': 1.0, 'b': 2.0}",
        before=_between("self.h@['a'] = self.h@.pop('a')", "self.h@['b'] = self.h@.pop('b')"),
        loss=_EXTRA + "next(iter(self.h@.values()))",
    ),
    "enum": Piece(
        module="Mode@ = enum.Enum('Mode', 'A B')",
        before="self.mode@ = Mode@.B if n == LATE else Mode@.A",
        loss=_EXTRA + "self.mode@.value",
    ),
    "toggled inside": Piece(
        build="self.on@ = False",
        loss="self.on@ = not self.on@\n" + _EXTRA + "self.on@",
        shown="self.on@",
    ),
    "swapped inside": Piece(
        build="self.h@ = [torch.ones(()), torch.zeros(())]",
        loss="self.h@.reverse()\n" + _EXTRA + "self.h@[0]",
        shown="self.h@",
    ),
    "function": Piece(
        before="self.f@ = torch.tanh if EARLY <= n < LATE else F.softplus",
        loss="loss = loss + self.f@(q).mean()",
    ),
    "global function": Piece(
        module="def f@(q):\n    return q.mean()",
        before=_between("globals()['f@'] = torch.sum", "globals()['f@'] = lambda q: -q.mean()"),
        loss="loss = loss + f@(q)",
    ),
    "method": Piece(
        body="def f@(self, q):\n    return q.mean()",
        before=_between("type(self).f@ = lambda self, q: -q.mean()", "self.f@ = torch.sum"),
        loss="loss = loss + self.f@(q)",
    ),
    "special method": Piece(
        module="class Box@:\n    def __call__(self):\n        return 1.0",
        build="self.h@ = Box@()",
        before=_between("Box@.__call__ = lambda self: 2.0", "Box@.__call__ = lambda self: 0.0"),
        loss=_EXTRA + "self.h@()",
    ),
    "object's class": Piece(
        module="class A@:\n    w = 1.0\nclass B@:\n    w = 2.0",
        build="self.h@ = A@()",
        before=_between("self.h@.__class__ = B@", "self.h@.__class__ = A@"),
        loss=_EXTRA + "self.h@.w",
    ),
    "defaults": Piece(
        module="def f@(w=1.0):\n    return w",
        before=_between("f@.__defaults__ = (2.0,)", "f@.__defaults__ = (0.5,)"),
        loss=_EXTRA + "f@()",
    ),
    "clock": Piece(loss=_EXTRA + "min(1, self.setup.clock.gradient_steps / 12)"),
    "forward hook": _hook("self.layer.register_forward_hook(lambda m, i, o: o * 2)"),
    "pre-hook": _hook("self.layer.register_forward_pre_hook(lambda m, i: i[0] + 1)"),
    "tensor hook": _hook("self.layer.weight.register_hook(lambda g: g + 1)"),
    "backward hook": _hook(
        "self.policy.register_full_backward_pre_hook(lambda m, g: (g[0] * -2,))"
    ),
    "hook's number": Piece(
        build="self.h@ = h = [1.0]\nself.layer.bias.register_hook(lambda g: g + h[0])",
        before="self.h@[0] = n / 9",
    ),
    "custom backward": Piece(
        module=_FUNCTION.replace("FACTOR", "H@['w']"),
        before="H@['w'] = -3.0 if n == LATE else 1.0",
        loss="loss = loss + Scale@.apply(q).mean()",
    ),
    "frozen layer": Piece(
        before=_between("self.layer.bias.requires_grad = False", "self.layer.requires_grad_()"),
    ),
    "frozen inside": Piece(
        loss="self.layer.weight.requires_grad_(False)\n"
        "loss = loss + self.layer(x + 1).square().mean()\n"
        "self.layer.weight.requires_grad_(True)"
    ),
    "new layer": Piece(
        build="self.m@ = nn.Sequential(nn.Tanh())",
        before=_between("self.m@[0] = nn.Sigmoid()", "self.m@.append(nn.Softplus())"),
        loss="loss = loss + self.m@(q).mean()",
    ),
    "dropout": Piece(
        build="self.m@ = nn.Dropout(0.1)",
        before=_between("self.m@.p = 0.6", "self.m@.p = 0.0"),
        loss="loss = loss + self.m@(q).mean()",
    ),
    "batch norm": Piece(
        build="self.m@ = nn.BatchNorm1d(3, affine=False)",
        before=_between("self.m@.momentum = 0.5", "self.m@.reset_running_stats()"),
        loss="out['normed@'] = self.m@(x).square().mean()",
    ),
    "new tensor": Piece(
        build="self.t@ = torch.ones(2)",
        before=_between("self.t@ = torch.full((2,), 2.0)", "self.t@.data = torch.zeros(2)"),
        loss="loss = loss + (q * self.t@).mean()",
    ),
    "reshaped tensor": Piece(
        build="self.t@ = torch.arange(4.0).view(2, 2)",
        before=_between("self.t@.t_()", "self.t@.data = self.t@[:1]"),
        loss="loss = loss + (q * self.t@[-1]).mean()",
    ),
    "array as a tensor": Piece(
        build="self.h@ = np.ones(2, 'f')",
        before=_between("self.h@[0] = 3", "self.h@ = np.zeros(2, 'f')"),
        loss="loss = loss + (q * torch.from_numpy(self.h@)).mean()",
    ),
    "lazy constant": Piece(
        module=_LAZY, build="self.h@ = Box@()", loss="loss = loss + (q * self.h@.mask).mean()"
    ),
    "target": Piece(
        build="self.target@, self.count@ = trainer.Target(self.policy), 0",
        step="self.count@ += 1\nif self.count@ % EARLY == 0:\n    self.target@.follow(1.0)",
        shown="self.count@",
    ),
    "new __dict__": Piece(
        module="class Box@:\n    w = 1.0",
        build="self.h@ = Box@()",
        before=_between("self.h@.__dict__ = {'w': 2.0}", "self.h@.__dict__ = {}"),
        loss=_EXTRA + "self.h@.w",
    ),
    "data changed in place": Piece(step="self.layer.bias.data *= 0.9"),
    "stored slice": Piece(
        build="self.n@, self.s@ = 0, slice(0)",
        loss="self.n@ += 1\nself.s@ = slice(self.n@)",
        shown="self.s@.stop",
        compiles=False,
    ),
    "scheduler's flag": Piece(
        module=_WARM_UP,
        build="self.s@ = Warm@(optim.SGD([torch.zeros(1)]))",
        loss="self.s@.step()\n" + _EXTRA + "self.s@.is_warm",
        compiles=False,
    ),
    "scheduler's tensor": Piece(
        build="self.t@ = t = torch.zeros(())\n"
        "self.s@ = lr_scheduler.LambdaLR(optim.SGD([torch.zeros(1)]), lambda _: t.item())",
        loss="self.t@.add_(1)\nself.s@.step()",
        shown="1000 * self.s@.get_last_lr()[0]",
        compiles=False,
    ),
    "import": Piece(loss="import statistics\n" + _EXTRA + "statistics.fmean([1, 2])"),
    "list of losses": Piece(
        build="self.h@ = []", loss="self.h@.append(loss.detach())", shown="self.h@", compiles=False
    ),
    "dict of losses": Piece(
        build="self.h@ = {}",
        loss="self.h@['loss'] = loss.detach()",
        shown="self.h@",
        compiles=False,
    ),
    "running mean": Piece(
        build="self.t@ = None",
        loss="self.t@ = x.mean() if self.t@ is None else 0.9 * self.t@ + 0.1 * x.mean()",
        shown="self.t@",
        compiles=False,
    ),
    "kept argument": Piece(
        loss="out['moved@'] = (x - getattr(self, 't@', x)).sum()\nself.t@ = x", compiles=False
    ),
    "written array": Piece(
        build="self.h@ = np.zeros(3, 'f')",
        before="self.on@ = float(n >= EARLY)",
        loss="torch.from_numpy(self.h@).add_(x[0] * self.on@)",
        shown="self.h@",
        compiles=False,
    ),
    "array of a tensor": Piece(
        build="self.t@ = torch.zeros(1)\nself.h@ = self.t@.numpy()",
        before="self.on@ = float(n >= EARLY)",
        loss="self.t@.add_(self.on@)\n" + _EXTRA + "float(self.h@[0])",
        compiles=False,
    ),
    "NumPy's generator": Piece(loss=_EXTRA + "float(self.rng.random() > 0.8)", compiles=False),
    "np.random": Piece(loss=_EXTRA + "float(np.random.rand() > 0.8)", compiles=False),
    "random": Piece(loss=_EXTRA + "(random.random() > 0.8)", compiles=False),
    "own generator": Piece(
        build="self.g@ = torch.Generator().manual_seed(1)",
        loss=_EXTRA + "torch.rand((), generator=self.g@)",
        compiles=False,
    ),
    "itertools": Piece(
        build="self.c@ = itertools.count()", loss=_EXTRA + "(next(self.c@) == LATE)", compiles=False
    ),
    "generator": Piece(
        build="self.c@ = (k == LATE for k in range(99))",
        loss=_EXTRA + "next(self.c@)",
        compiles=False,
    ),
    "context variable": Piece(
        module="V@ = contextvars.ContextVar('w')",
        before="V@.set(n == LATE)",
        loss=_EXTRA + "V@.get()",
        compiles=False,
    ),
    "cache": Piece(
        module="@@functools.cache\ndef f@():\n    return {'w': 1.0}",
        before="f@()['w'] = float(n == LATE)",
        loss=_EXTRA + "f@()['w']",
        compiles=False,
    ),
    "rare append": _rarely("self.h@.append(1)", build="self.h@ = []", shown="self.h@"),
    "rare item": _rarely("self.w@ = loss.item()", build="self.w@ = 0.0", shown="self.w@"),
    "rare print": _rarely(
        "print('due', file=self.h@)", build="self.h@ = io.StringIO()", shown="self.h@.getvalue()"
    ),
    "rare reseeding": _rarely("torch.manual_seed(3)"),
    "nested capture": Piece(
        body="def f@(self, x):\n    return x.sum(1)",
        loss="out['inferred@'] = float(self.infer(self.f@, x).sum())",
        compiles=False,
    ),
    "value in backward": Piece(
        module=_FUNCTION.replace("FACTOR", "float(g.flatten().tolist()[0] > 0)"),
        loss="loss = loss + Scale@.apply(q).mean() * x[0, 0]",
        compiles=False,
    ),
    "item": _read("t.item()"),
    "if": _read("2 if t > 0.8 else 1"),
    "tolist": _read("t.tolist()"),
    "format": _read("float(f'{t:.2f}')"),
    "asarray": _read("float(np.asarray(t))"),
    "dlpack": _read("float(np.from_dlpack(t))"),
    "address": _read("ctypes.c_float.from_address(t.data_ptr()).value"),
    "storage": _read("t.untyped_storage()[2] / 99"),
    "pickle": _read("pickle.loads(pickle.dumps(t))"),
    "equal": _read("1 + torch.equal(t.round(), torch.ones(()))"),
    "list of tensors": _read("torch.tensor([t, t]).mean()"),
    "legacy constructor": _read("torch.FloatTensor([t]).mean()"),
    "index": _read("[0.5, 1.5][(t > 0.8).long()]"),
    "list index": _read("x[[(t > 0.8).long()], 0].sum().cos()"),
    "list as an index": _read("x[:, 0].repeat(9)[list((t > 0.8).long().repeat(33))].mean().cos()"),
    "keyword data": _read("torch.tensor(data=[t, t]).mean()"),
    "size": _read("torch.ones((t > 0.8).long() + 1).sum()"),
    "apply_": _read("t.clone().apply_(lambda v: v + 1)"),
    "mask": _read("x[x > 0].mean().nan_to_num()"),
}

TORCH_OPTIMIZERS = [
    "Adam(self.trained, 0.02, eps=1e-3)",
    "Adam(self.trained, 0.02, eps=1e-3, amsgrad=True, weight_decay=0.1)",
    "AdamW(self.trained, 0.02, eps=1e-3)",
    "RAdam(self.trained, 0.02, eps=1e-3)",
    "RMSprop(self.trained, 0.01, eps=1e-3, momentum=0.5)",
    "SGD(self.trained, 0.02)",
    "SGD(self.trained, 0.02, momentum=0.9, nesterov=True)",
]
SCHEDULERS = [
    "StepLR(self.optimizer, EARLY, 0.3)",
    "CosineAnnealingLR(self.optimizer, 30)",
    "LambdaLR(self.optimizer, lambda k: 1 / float(1 + k))",
    "LambdaLR(self.optimizer, lambda _, k=itertools.count(1): 1 / next(k))",
    "SequentialLR(self.optimizer, [lr_scheduler.LinearLR(self.optimizer), "
    "lr_scheduler.ExponentialLR(self.optimizer, 0.8)], [LATE])",
]

_ZERO, _BACKWARD, _STEP = "self.optimizer.zero_grad()", "loss.backward()", "self.optimizer.step()"
_CLIP = "out['norm'] = nn.utils.clip_grad_norm_(self.trained, 0.5)"
# Ways to use a torch optimiser: what stands in `update`, and what after it.
STEPS = {
    "usual": Piece(step=f"{_ZERO}\n{_BACKWARD}\n{_STEP}"),
    "clipped": Piece(step=f"{_ZERO}\n{_BACKWARD}\n{_CLIP}\n{_STEP}"),
    "zeroed last": Piece(step=f"{_BACKWARD}\n{_STEP}\n{_ZERO}"),
    "zeroed in place": Piece(step=f"self.optimizer.zero_grad(False)\n{_BACKWARD}\n{_STEP}"),
    "stepped outside": Piece(step=f"self.zero_grad()\n{_BACKWARD}", after=_STEP),
    "zeroed outside": Piece(step=_BACKWARD, after=f"{_STEP}\n{_ZERO}"),
    "accumulated outside": Piece(step=_BACKWARD, after=f"if n % 3 == 0:\n    {_STEP}\n    {_ZERO}"),
    "accumulated inside": Piece(
        build="self.waiting = 0",
        step=f"{_BACKWARD}\nself.waiting += 1\nif self.waiting % 3 == 0:\n    {_STEP}\n    {_ZERO}",
    ),
    "gradients assigned": Piece(
        step="live = [p for p in self.trained if p.requires_grad]\n"
        f"{_ZERO}\nfor p, g in zip(live, torch.autograd.grad(loss, live)):\n"
        f"    p.grad = g.contiguous()\n{_STEP}"
    ),
    "gradient kept": Piece(
        build="self.kept = []",
        step=f"{_ZERO}\n{_BACKWARD}\n{_STEP}",
        after="if n in (EARLY, LATE):\n    self.kept.append(self.layer.weight.grad)",
        shown="self.kept",
    ),
    "view of a gradient kept": Piece(
        build="self.kept = []",
        step=f"{_ZERO}\n{_BACKWARD}\n{_STEP}",
        after="if n in (EARLY, LATE):\n    self.kept.append(self.layer.weight.grad.numpy()[0])",
        shown="self.kept",
    ),
    "rate set by hand": Piece(
        before="self.optimizer.param_groups[0]['lr'] = 0.03 / n",
        step=f"{_ZERO}\n{_BACKWARD}\n{_STEP}",
    ),
    "state reset": Piece(
        before="if n == LATE:\n    for x in self.optimizer.state[self.layer.weight].values():\n"
        "        x is None or x.zero_()",
        step=f"{_ZERO}\n{_BACKWARD}\n{_STEP}",
    ),
}
