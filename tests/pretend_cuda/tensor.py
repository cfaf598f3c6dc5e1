"""Tensors that say `cuda:0`, and the operators on them, which compute on the CPU under CUDA's rules."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from pretend_cuda import rules

CUDA = torch.device("cuda", 0)


class CudaTensor(torch.Tensor):
    """Has the shape, strides and dtype of `host`, which holds its data."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        # A view of an ordinary tensor stays ordinary in inference mode.
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    # torch reaches for a tensor's memory in each of the following, and would pass `host` by.

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"CudaTensor({self.host!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __copy__(self):
        twin = CudaTensor(self.host).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin


class CudaMode(TorchDispatchMode):
    """Also serves the operators that make a CUDA tensor without being given one, such as `zeros` and `to`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def to_host(tree):
    """Any nesting of tuples, named tuples, lists and dicts, with CPU tensors of the same memory in place of CUDA's."""
    return tree_map_only(CudaTensor, lambda tensor: tensor.host, tree)


def to_device(tree):
    """The inverse of `to_host`."""
    return tree_map_only(torch.Tensor, CudaTensor, tree)


def dispatch(operator, args, kwargs):
    reads_cuda = any(tensor.is_cuda for tensor in rules.tensors_in((args, kwargs)))
    device = kwargs.get("device")
    returns_cuda = reads_cuda if device is None else device.type == "cuda"
    if not (reads_cuda or returns_cuda):
        return operator(*args, **kwargs)
    if operator is torch.ops.aten._has_compatible_shallow_copy_type.default:
        return all(tensor.is_cuda for tensor in args)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        # Inference mode hands over `to` and `item` whole. The rules are about the operators that they call.
        with CudaMode():
            return operator.decompose(*args, **kwargs)
    rules.check(operator, args, kwargs)

    host_kwargs = to_host(kwargs)
    if returns_cuda and device is not None:
        host_kwargs["device"] = torch.device("cpu")
    if host_kwargs.get("pin_memory"):
        host_kwargs["pin_memory"] = False
    result = operator(*to_host(args), **host_kwargs)

    in_place = (
        operator._schema.is_mutable and "out" not in kwargs and torch.Tag.inplace_view not in operator.tags
    )
    if in_place and isinstance(result, torch.Tensor):
        return args[0]
    if result is None or not returns_cuda:
        return result
    if operator.is_view or operator._schema.is_mutable:
        return return_and_correct_aliasing(operator, args, kwargs, to_device(result))
    return to_device(result)
