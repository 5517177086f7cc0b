"""A torch device that computes on the CPU, and is as strict as Apple's MPS.

It has no float64, does not mix with tensors on the CPU, and gives no NumPy array. Importing this
changes torch for good, so it is for a process of its own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
_setup_privateuseone_for_python_backend(NAME)
aten = torch.ops.aten
_CROSSING = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class OnDevice(torch.Tensor):
    """A tensor on the device, whose data is `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError(f"The {NAME} device has no float64.")
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=inner.dtype, device=f"{NAME}:0"
        )
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def __deepcopy__(self, memo):
        own = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        memo[id(self)] = torch.nn.Parameter(own, self.requires_grad) if is_parameter else own
        return memo[id(self)]

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.inner.tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.inner = other.inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        checked = (args[0], *args[2:]) if op in _INDEXING else (args, kwargs)
        if op not in _CROSSING and any(_is_on_cpu(x) and x.ndim for x in tree_leaves(checked)):
            raise RuntimeError(f"{op} got tensors on both {NAME} and the CPU.")
        if op in _CROSSING and (kwargs.get("non_blocking") or any(args[2:])):
            raise RuntimeError("A copy that does not wait may read memory that has been freed.")
        if op is aten.copy_.default and torch.float64 in (args[0].dtype, args[1].dtype):
            raise TypeError(f"The {NAME} device has no float64.")
        leaves = str(kwargs.get("device")) == "cpu" or (
            op is aten.copy_.default and _is_on_cpu(args[0])
        )
        result = op(*tree_map(_inner, args), **_for_cpu(tree_map(_inner, kwargs)))
        if leaves:
            return result
        result = tree_map(lambda x: OnDevice(x) if isinstance(x, torch.Tensor) else x, result)
        return return_and_correct_aliasing(op, args, kwargs, result)


def _is_on_cpu(x):
    return isinstance(x, torch.Tensor) and not isinstance(x, OnDevice)


def _inner(x):
    return x.inner if isinstance(x, OnDevice) else x


def _for_cpu(kwargs):
    return kwargs | {"device": "cpu"} if kwargs.get("device") else kwargs


def _making(op):
    return lambda *args, **kwargs: OnDevice(op(*args, **_for_cpu(kwargs)))


def _copy_from(source, target, non_blocking=False):
    _inner(target).copy_(_inner(source))
    return target


_LIBRARY = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    _LIBRARY.impl(_op, _making(_op), "PrivateUse1")
for _op in (aten.arange.default, aten.arange.start, aten.randperm.default, aten.linspace.default):
    _LIBRARY.impl(_op, _making(_op), "PrivateUse1")
_LIBRARY.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
