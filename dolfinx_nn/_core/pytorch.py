"""Every use of PyTorch's private names, and what happens in a release that lacks one."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

Context = Any
"""The ``ctx`` of an autograd function. No type describes the attributes that each sets on it."""
DispatchMode = TorchDispatchMode
"""The base of a class that sees every call of an operator in its block."""

_FOLLOWED = "dolfinx_nn.followed"
_PLAIN_TYPES = (Tensor, nn.Parameter)
_EAGER_NAMES = [
    "_C._are_functorch_transforms_active",
    "_C._functorch.get_interpreter_stack",
    "_C._get_dispatch_mode",
    "_C._get_tracing_state",
    "_C._has_storage",
    "_C._TorchDispatchModeKey.PROXY",
    "_C._will_engine_execute_node",
    "autograd.forward_ad._current_level",
    "Tensor._version",
]


def _missing(names: Sequence[str]) -> list[str]:
    missing = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    return missing


def _private(name: str) -> Callable[..., Any]:
    """A private function that we cannot do without."""
    if _missing([name]):
        raise RuntimeError(
            f"PyTorch {torch.__version__} lacks torch.{name}, which dolfinx_nn needs here. "
            "Upgrade dolfinx_nn, or use PyTorch 2.13."
        )
    return attrgetter(name)(torch)


_LACKING = _missing(_EAGER_NAMES)
if _LACKING:
    warnings.warn(
        f"PyTorch {torch.__version__} lacks {', '.join(_LACKING)}. So dolfinx_nn evaluates by "
        "tensor operations, which is slower, and shards do not work. Upgrade dolfinx_nn.",
        RuntimeWarning,
        stacklevel=1,
    )


def _is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or _LACKING
        or torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


def is_eager(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors, and only reverse-mode autograd is watching.

    Anywhere else a custom autograd function can lose a derivative, or be recorded as a constant.
    """
    if (
        _is_traced()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not torch._C._has_storage(tensor):
            return False
    return True


def is_plain(*tensors: Tensor) -> bool:
    """Whether :func:`is_eager` holds, and the tensors are on the CPU."""
    return is_eager(*tensors) and all(tensor.is_cpu for tensor in tensors)


def is_simply_transformed(*tensors: Tensor) -> bool:
    """Whether ``torch.func`` or forward mode is active, in a way that suits autograd functions.

    PyTorch does not differentiate such a function's forward-mode rule in forward mode, and gives
    zeros. So two levels of forward mode do not suit them.
    """
    if _is_traced() or any(type(tensor) not in _PLAIN_TYPES for tensor in tensors):
        return False
    kinds = [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]
    if not kinds:
        return all(map(torch._C._has_storage, tensors))
    return kinds.count("Jvp") <= 1 and set(kinds) <= {"Grad", "Jvp", "Vmap"}


def apply_eagerly(function: type[torch.autograd.Function], *args: object) -> Tensor:
    """``function.apply``, without its checks for transforms, where :func:`is_eager` holds."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def transform_depth() -> int:
    """How many ``torch.func`` transforms are active, outside ``torch.compile``."""
    if torch.compiler.is_compiling():
        return 0
    return len(_private("_C._functorch.get_interpreter_stack")() or ())


@contextmanager
def untraced() -> Iterator[None]:
    """Make ordinary tensors in the block, fit to be kept, whatever is tracing the call."""
    with (
        _private("utils._python_dispatch._disable_current_modes")(),
        _private("_C._DisableFuncTorch")(),
        torch.inference_mode(False),
    ):
        yield


def outside_transforms() -> AbstractContextManager[object]:
    """Run a block as if no ``torch.func`` transform were active, so that it may use autograd."""
    return _private("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")()


@contextmanager
def unwatched() -> Iterator[None]:
    """Call a user's function for its values alone. It may itself use autograd or ``torch.func``."""
    with (
        _private("utils._python_dispatch._disable_current_modes")(),
        outside_transforms(),
        without_saved_tensor_hooks(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether calling a module may do more than its ``forward``."""
    names = "_forward_hooks", "_forward_pre_hooks"
    return any(getattr(module, name, True) for name in names)


def as_array(tensor: Tensor) -> np.ndarray:
    """An ordinary tensor's values, as the kernels take them."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def untracked_array(tensor: Tensor) -> np.ndarray:
    """A tensor's values, also within ``torch.func.grad`` or ``jvp``."""
    with untraced():
        return as_array(torch.func.debug_unwrap(tensor))


def version(tensor: Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_wanted(ctx: Context, position: int, skipped: int = 0) -> bool:
    """Whether the running backward pass uses an input's gradient, and not only may use it.

    The position counts from the first tensor, before which ``skipped`` other inputs stand.
    """
    if not ctx.needs_input_grad[skipped + position]:
        return False
    node = ctx.next_functions[position][0]
    if node is None:
        # A view that was made before its base came to require a gradient.
        return False
    # The engine does not answer for a leaf.
    return hasattr(node, "variable") or torch._C._will_engine_execute_node(node)


def entrywise_sources(tensor: Tensor) -> list[Tensor]:
    """The leaves from which PyTorch's own operations made a tensor without changing the shape.

    A part of the graph that an earlier call has followed is not followed again.
    """
    leaves = []
    edges = [(tensor.grad_fn, tensor.output_nr)]
    while edges:
        node, output = edges.pop()
        if node is None or isinstance(node, BackwardCFunction):
            continue
        metadata = cast(dict[str, bool], node.metadata)
        if _FOLLOWED in metadata or tuple(node._input_metadata[output].shape) != tensor.shape:
            continue
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        else:
            metadata[_FOLLOWED] = True
            edges += node.next_functions
    return leaves


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The tensors into which a backward pass from this one would accumulate gradients."""
    seen = set()
    nodes = [tensor.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def backward_pass() -> int:
    """A number that tells the running backward pass from all others; -1 outside one."""
    return _private("_C._current_graph_task_id")()


def after_backward(callback: Callable[[], None]) -> None:
    """Call a function when the running backward pass ends."""
    _private("autograd.Variable._execution_engine.queue_callback")(callback)


class CheckpointRun(NamedTuple):
    """One run of a function under ``checkpoint(..., use_reentrant=False)``.

    Attributes:
        checkpoint: The same object in all runs. It lives for as long as another may follow.
        repeat: None in the first run. Otherwise an object that lives for as long as this run.
    """

    checkpoint: object
    repeat: object | None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[list[Callable[[Tensor], object]]]:
    """Hide a block from checkpoints. It gets their hooks that pack tensors, innermost first."""
    top = _private("_C._autograd._top_saved_tensors_default_hooks")
    stack = []
    try:
        while (hooks := top(True)) is not None:
            stack.append(hooks)
            _private("_C._autograd._pop_saved_tensors_default_hooks")()
        yield [pack for pack, _ in stack]
    finally:
        for hooks in reversed(stack):
            _private("_C._autograd._push_saved_tensors_default_hooks")(*hooks)


def checkpoint_runs() -> list[CheckpointRun]:
    """The runs that the caller is in, from the innermost one. Their hooks hold the checkpoint."""
    with without_saved_tensor_hooks() as hooks:
        packs = list(hooks)
    runs = []
    for pack in packs:
        if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
            continue
        held = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
        if "frame" in held:
            runs.append(CheckpointRun(held["frame"], None))
        elif "target_frame_ref" in held:
            runs.append(CheckpointRun(held["target_frame_ref"](), pack))
        else:
            raise RuntimeError(
                f"dolfinx_nn does not know the checkpoints of PyTorch {torch.__version__}. Upgrade "
                "dolfinx_nn, or use PyTorch 2.13."
            )
    return runs


def next_node_number() -> int | None:
    """Inside an autograd function's ``forward``, the number of the graph's next node; else None."""
    if _private("_C._is_fwd_grad_enabled")() or torch.is_inference_mode_enabled():
        return None
    return _private("_C._autograd._get_sequence_nr")()


def reentrant_node_number() -> int | None:
    """The number of the node whose function ``use_reentrant=True`` is repeating, if any."""
    node = _private("_C._current_autograd_node")()
    if node is None or node.name() != "CheckpointFunctionBackward":
        return None
    return node._sequence_nr()


def as_ordinary(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Call one of PyTorch's functions as if no argument were of a subclass of ``Tensor``."""
    with _private("_C.DisableTorchFunctionSubclass")():
        return function(*args, **kwargs)


def require(conditions: Tensor, message: str) -> None:
    """Raise a ``ValueError`` unless all conditions hold, in a way that suits any transform."""
    if torch.compiler.is_compiling():
        torch._assert_async(conditions.all(), message)
    elif not torch.func.debug_unwrap(conditions).all():
        raise ValueError(message)


def recorded_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    given: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """The operator behind ``torch.while_loop``, which itself would compile both functions."""
    return _private("ops.higher_order.while_loop")(condition, body, state, given)


def exporting() -> AbstractContextManager[None]:
    """Make ``torch.compiler.is_exporting()`` hold in the block."""
    from torch._export.utils import _compiling_state_context

    return _compiling_state_context()


def is_inference_export() -> bool:
    """Whether an export is running that records no derivatives."""
    return (
        torch.compiler.is_exporting()
        and not torch.is_grad_enabled()
        and not _private("_C._are_functorch_transforms_active")()
        and torch.autograd.forward_ad._current_level < 0
    )


def fake_mode() -> AbstractContextManager[object]:
    """In this block, operators give tensors that have a shape and a type but no data."""
    return _private("_subclasses.FakeTensorMode")(allow_non_fake_inputs=True)


def with_data(tensor: Tensor) -> Tensor:
    """The tensor for which a fake one stands during an export. Any other is given as it is."""
    mode = getattr(tensor, "fake_mode", None)
    if mode is None:
        return tensor
    converter = mode.fake_tensor_converter.meta_converter
    for real, number in converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(number) is tensor:
            return with_data(real)
    raise RuntimeError(
        f"The export of PyTorch {torch.__version__} hides a tensor that dolfinx_nn must read. Of a "
        "moved model, export the frozen() copy."
    )


def standard_decomposition(operator: object) -> Callable[..., object] | None:
    """PyTorch's definition of an operator in terms of others, if it has one."""
    return _private("_decomp.decomposition_table.get")(operator)


class Module(nn.Module):
    """A module that can say how ``.to()``, ``.float()`` and ``state_dict`` treat it."""

    def parameter(self, name: str) -> Tensor:
        """One of this module's own parameters, without the cost of attribute lookup."""
        return cast(Tensor, self._parameters[name])

    def buffer(self, name: str) -> Tensor:
        """One of its buffers."""
        return cast(Tensor, self._buffers[name])

    def convert(self, change: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Apply a change of dtype or device to one tensor of this module or a child."""
        return change(tensor)

    def converted(self) -> None:
        """Called after such a change, and after a ``state_dict`` is loaded."""

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add entries to a ``state_dict``."""

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take those entries out of a ``state_dict``, before any other is loaded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(lambda tensor: self.convert(fn, tensor), recurse)
        self.converted()
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        self.write_state(destination, prefix)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
        self.read_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)
        self.converted()


for _name in ("_apply", "_save_to_state_dict", "_load_from_state_dict"):
    _private(f"nn.Module.{_name}")
