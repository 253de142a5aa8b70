"""Computes operations on the stand-in's tensors, and refuses the mixes of devices that CUDA refuses."""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
# Besides views, these touch no values, so torch's own CUDA versions run.
WITHOUT_KERNEL = {
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_strided.default,
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
}
TAKE_HOST_SCALARS = {aten.add, aten.add_, aten.sub, aten.sub_, aten.mul, aten.mul_, aten.div, aten.div_, aten.rsub}


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def on_device(tensor, device):
    moved = torch.empty_like(tensor, device=device)
    on_host(moved).copy_(tensor)
    return moved


def check_devices(operation, tensors):
    if operation.overloadpacket in TAKE_HOST_SCALARS:
        written = tensors[:1] if operation._schema.is_mutable else []
        tensors = written + [tensor for tensor in tensors if tensor.is_cuda or tensor.ndim > 0]
    devices = {str(tensor.device) for tensor in tensors}
    if len(devices) > 1 and operation not in COPIES:
        raise RuntimeError(f"{operation} mixes devices: {sorted(devices)}")


def gru_cell(from_input, from_hidden, hidden, input_bias, hidden_bias):
    """CUDA's fused cell has no CPU kernel. It keeps its inputs for the backward pass."""
    inputs = torch.cat([from_input + input_bias, from_hidden + hidden_bias, hidden], 1)
    return next_hidden(inputs), inputs


def next_hidden(inputs):
    reset_x, update_x, new_x, reset_h, update_h, new_h, hidden = inputs.chunk(7, 1)
    new = torch.tanh(new_x + torch.sigmoid(reset_x + reset_h) * new_h)
    return torch.lerp(new, hidden, torch.sigmoid(update_x + update_h))


def gru_cell_backward(grad_output, inputs, _has_bias):
    reset_x, update_x, new_x, reset_h, update_h, new_h, hidden = inputs.chunk(7, 1)
    reset = torch.sigmoid(reset_x + reset_h)
    update = torch.sigmoid(update_x + update_h)
    new = torch.tanh(new_x + reset * new_h)
    grad_new = aten.tanh_backward(grad_output * (1 - update), new)
    gates = [
        aten.sigmoid_backward(grad_new * new_h, reset),
        aten.sigmoid_backward(grad_output * (hidden - new), update),
    ]
    grad_input = torch.cat([*gates, grad_new], 1)
    grad_hidden = torch.cat([*gates, grad_new * reset], 1)
    return grad_input, grad_hidden, grad_output * update, grad_input.sum(0), grad_hidden.sum(0)


CUDA_ONLY = {aten._thnn_fused_gru_cell.default: gru_cell, aten._thnn_fused_gru_cell_backward.default: gru_cell_backward}


class StandIn(TorchDispatchMode):
    """`watchers` are called with each operation that a GPU would compute, and its arguments."""

    def __init__(self):
        super().__init__()
        self.watchers = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = [device for device in (kwargs.get("device"), *(tensor.device for tensor in tensors)) if device]
        gpus = [device for device in devices if device.type == "cuda"]
        if not gpus or operation.is_view or operation in WITHOUT_KERNEL or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        check_devices(operation, tensors)
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operation.name(), "CUDA"):
            raise NotImplementedError(f"{operation} has no CUDA kernel")
        for watch in self.watchers:
            watch(operation, args)

        twins = {id(tensor): on_host(tensor) for tensor in tensors}
        originals = {id(twins[id(tensor)]): tensor for tensor in tensors}
        host_args, host_kwargs = tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
        target = kwargs.get("device") or gpus[0]
        if kwargs.get("device"):
            host_kwargs["device"] = torch.device("cpu")
        results = CUDA_ONLY.get(operation, operation)(*host_args, **host_kwargs)

        def placed(result):
            if id(result) in originals:  # written in place
                return originals[id(result)]
            return on_device(result, target) if target.type == "cuda" else result

        return tree_map_only(torch.Tensor, placed, results)
