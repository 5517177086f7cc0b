"""The private names of torch that capture needs. If a release lacks one, training is eager."""

import pkgutil
from typing import Any

import torch

missing: list[str] = []


class _Absent:
    """Stands in for a name that is gone, so that the modules which use it can still be imported."""

    grad = None


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name.replace(":", "."))
        return _Absent


TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
TensorBase = _find("torch._C:TensorBase")
DisableFuncTorch = _find("torch._C:_DisableFuncTorch")
DisableTorchFunction = _find("torch._C:DisableTorchFunction")
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled")
resolve_overload = _find("torch._C:_jit_resolve_packet")
storage_use_count = _find("torch._C:_storage_Use_Count")
# These are attributes of other objects, and are used there.
_find("torch.distributions:Distribution._validate_args")
_find("torch:ops.aten.add.Tensor._schema")
_find("torch:ops.aten.add._qualified_op_name")

# A simulator's pin can bring a torch that is older than the package asks for. Its AdamW does not
# say in its groups that the decay is decoupled, so it would be replayed as an Adam.
if torch.__version__ < "2.7":
    missing.append("the optimisers of torch 2.7")
