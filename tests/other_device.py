"""A second device that needs no hardware, to catch tensors made in the wrong place.

Its tensors point at CPU memory but follow CUDA's rules: they mix with no CPU tensor except a
scalar or an index, and they do not turn into NumPy arrays. Importing this registers the device
for good, with torch's private hooks, so it is imported only in a process of its own.

It also notes each operation at which a GPU would make the host wait.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
OTHER, CPU = torch.device("other", 0), torch.device("cpu")
aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_alive = []  # An alias does not own its memory.
waits = []
shapes = []  # Those of the results of each operation on the device.


def _alias(tensor, device):
    """Return a tensor on the device with the same memory."""
    if tensor.device == device:
        return tensor
    storage = tensor.untyped_storage()
    _alive.append(storage)
    twin = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    layout = (twin, tensor.storage_offset(), tensor.shape, tensor.stride())
    if device == CPU:
        return torch.empty(0, dtype=tensor.dtype).set_(*layout)
    return _point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), *layout)


def _point(alias, *layout):
    # Only the CPU's kernels know how to point a tensor at memory, and they never read it.
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return aten.set_.source_Storage_storage_offset.redispatch(keys, alias, *layout)


def _waits(func, args, kwargs, target):
    """Whether an operation needs a value on the host, or is a blocking copy from there."""
    if func is aten._to_copy.default:
        crosses = args[0].is_cpu != (target.type == "cpu")
        return crosses and not (args[0].is_cpu and kwargs.get("non_blocking"))
    if func is aten.copy_.default:
        return args[0].is_cpu != args[1].is_cpu and (args[0].is_cpu or args[2:] != (True,))
    if func.overloadpacket in INDEXING:
        return any(v is not None and (v.is_cpu or v.dtype == torch.bool) for v in args[1])
    checked = (aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd)
    asks = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return func.overloadpacket in checked or not asks.isdisjoint(func.tags)


def _run(func, *args, **kwargs):
    tensors = [v for v in tree_leaves((args, kwargs)) if isinstance(v, torch.Tensor)]
    there = any(v.device == OTHER for v in tensors)
    target = kwargs.get("device") or (OTHER if there else CPU)
    if not there and target.type == "cpu":
        return func(*args, **kwargs)
    if there and func.overloadpacket not in COPIES:
        strict = tensors[:1] if func.overloadpacket in INDEXING else tensors
        if any(v.is_cpu and v.ndim > 0 for v in strict):
            raise RuntimeError(f"{func} mixes tensors of two devices")
    if _waits(func, args, kwargs, target):
        waits.append(str(func))
    twins = {id(v): _alias(v, CPU) for v in tensors}
    originals = {id(twins[id(v)]): v for v in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda v: twins[id(v)], (args, kwargs))
    result = func(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
    if torch.Tag.inplace_view in func.tags and there:  # As squeeze_, which changes the layout.
        original = tensors[0]
        layout = result.storage_offset(), result.shape, result.stride()
        return _point(original, original.untyped_storage(), *layout)
    shapes.append((func, [v.shape for v in tree_leaves(result) if isinstance(v, torch.Tensor)]))
    home = CPU if target.type == "cpu" else OTHER
    return tree_map_only(
        torch.Tensor, lambda v: originals[id(v)] if id(v) in originals else _alias(v, home), result
    )


class Simulated(TorchDispatchMode):
    """Inside this, the device "other" works."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})


# torch.tensor(..., device=...) goes round dispatch modes, by way of these two.
@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty_strided(size, stride, *, dtype=None, **_):
    with _disable_current_modes():
        return _alias(torch.empty_strided(size, stride, dtype=dtype), OTHER)


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(source, target, non_blocking=False):
    waits.append("torch.tensor")
    with _disable_current_modes():
        _alias(target, CPU).copy_(_alias(source, CPU))
    return target
