"""A device that is not the CPU, for machines with no GPU.

Its tensors say that they are on `meta` and keep their numbers on the CPU. As on a GPU, they refuse
to meet a CPU's tensor or generator, oneDNN, or numpy.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

NAME = "meta"
CROSSING = ("copy_", "_to_copy", "index", "index_put_")
"""A GPU takes a CPU's tensors in these."""


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        with torch.inference_mode(numbers.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                numbers.shape,
                numbers.stride(),
                numbers.storage_offset(),
                dtype=numbers.dtype,
                device=NAME,
            )
        tensor.numbers = numbers
        return tensor

    def tolist(self):
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _here(value):
    if isinstance(value, list | tuple):
        return [_here(each) for each in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.numbers if isinstance(value, Elsewhere) else value


def _run(func, args, kwargs):
    given = [
        x for each in (*args, *kwargs.values()) for x in (each if type(each) is list else [each])
    ]
    ours = {id(each.numbers): each for each in given if isinstance(each, Elsewhere)}
    if ours and func._opname not in CROSSING:
        assert func.namespace != "mkldnn", func
        assert not any(isinstance(each, torch.Generator) for each in given), func
        assert not any(type(each) is torch.Tensor and each.dim() for each in given), func
    device = next((each for each in given if isinstance(each, torch.device)), None)
    stays = device.type == NAME if device else bool(ours)
    args, kwargs = _here(args), {key: _here(value) for key, value in kwargs.items()}
    result = func(*args, **kwargs)
    if not stays:
        return result
    return tree_map_only(
        torch.Tensor, lambda each: ours[id(each)] if id(each) in ours else Elsewhere(each), result
    )


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Its wrapper takes longer than the operators do.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """`torch.tensor` drops its numbers on the way to `meta`, without an operator."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == NAME:
            return func(*args, **kwargs | {"device": "cpu"}).to(NAME)
        return func(*args, **kwargs)


@contextmanager
def available():
    with _Operators(), _Literals():
        yield
