"""A device for which dolfinx_nn has no kernels. Importing this registers it for the whole process.

Its tensors keep their numbers on the CPU. Like a real device's, they refuse to meet CPU tensors
that have axes, or to become arrays.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
DEVICE, CPU = torch.device("other", 0), torch.device("cpu")


class Other(torch.Tensor):
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout
        )
        self.numbers = numbers
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace != "aten":
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        on_cpu = [t for t in leaves if isinstance(t, torch.Tensor) and t.is_cpu and t.ndim]
        assert not on_cpu or operator is torch.ops.aten.copy_.default, f"{operator} mixes devices"
        own, options = tree_map_only(Other, lambda t: t.numbers, (args, kwargs))
        result = operator(*own, **tree_map_only(torch.device, lambda _: CPU, options))
        if operator._schema.is_mutable:
            return args[0]
        return result if kwargs.get("device") == CPU else tree_map_only(torch.Tensor, Other, result)


def _factory(operator):
    def make(*args, **kwargs):
        return Other(operator(*args, **kwargs | {"device": CPU}))

    return make


_library = torch.library.Library("aten", "IMPL")
for _operator in (
    torch.ops.aten.empty.memory_format,
    torch.ops.aten.empty_strided.default,
    torch.ops.aten.arange.default,
):
    _library.impl(_operator, _factory(_operator), "PrivateUse1")
_library.impl(
    "_copy_from",
    lambda source, target, *_: (target.numbers.copy_(source), target)[1],
    "PrivateUse1",
)
