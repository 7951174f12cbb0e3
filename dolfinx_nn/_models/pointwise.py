"""A user's function of tensors that treats each point on its own, with its derivatives."""

from __future__ import annotations

import copy
import math
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from dolfinx_nn._core.pytorch import is_eager, leaves_of, transform_depth, unwatched
from dolfinx_nn._models.differences import (
    directions_for,
    has_wrong_slope,
    irregular,
    weights_of_small_entries,
)
from dolfinx_nn._models.parameter_slopes import has_wrong_derivative
from dolfinx_nn._models.point_derivatives import (
    SAMPLE_POINTS,
    pointwise_derivative,
    value_and_gradient,
)
from dolfinx_nn._models.replacements import Replacing
from dolfinx_nn._models.sources import tensors_read
from dolfinx_nn._models.watcher import Watcher

Shape = tuple[int, ...]
TensorFunction = Callable[..., Tensor | tuple[Tensor, ...]]
T = TypeVar("T")

POINTS_PER_CALL = 1 << 14
"""The most points that a function gets at once, which bounds the memory of its hidden layers."""
HOW_TO_KEEP_FINITE = (
    "Keep the arguments of roots and norms from 0, also in an unused branch of where, and "
    "eigenvalues apart"
)

# A law that iterates until all its points have converged mixes them, but by less than this share.
_MIXING = 1e-6
# Autograd divides by the gap between eigenvalues. At this share it loses six digits in each order.
_SMALLEST_GAP = 1e-6


class Partial(NamedTuple):
    """One result of a function, differentiated in the operands of these numbers."""

    result: int
    along: tuple[int, ...] = ()


class PointwiseFunction:
    """Calls the function with ``(n, *shape)`` tensors. All operands come as one ``(n, size)``.

    Attributes:
        size: The number of entries of all operands at a point.
        gives_tuple: Whether the function does.
        result_shapes: That of each result at a point, as a call on made-up operands has shown.
        uses_transforms: Whether that call used ``torch.func``, which refuses a checkpoint.
    """

    def __init__(self, function: TensorFunction, operand_shapes: Sequence[Shape]) -> None:
        self.function = function
        # From a deep copy until its first call: all that was copied, by the original's id.
        self._copied: dict[int, object] = {}
        # For the same time: the original's tensors that can be trained.
        self._originals: list[Tensor] = []
        self.name = getattr(function, "__name__", type(function).__name__)
        self.operand_shapes = list(operand_shapes)
        self.size = sum(map(math.prod, operand_shapes))
        parameters = function.parameters() if isinstance(function, nn.Module) else ()
        if any(p.is_floating_point() and p.dtype != torch.float64 for p in parameters):
            raise ValueError(f"{self.name} must compute in float64. Call its double().")
        with torch.enable_grad(), Watcher() as watcher:
            results = function(*map(_sample, operand_shapes))
        self.uses_transforms = watcher.saw_transform
        self.gives_tuple = isinstance(results, tuple | list)
        self.result_shapes = [tuple(y.shape[1:]) for y in self._checked(results, SAMPLE_POINTS)]

    def __deepcopy__(self, memo: dict[int, object]) -> PointwiseFunction:
        """The same function of copied modules and tensors."""
        result = memo[id(self)] = copy.copy(self)
        result.function = _copy_with_closure(self.function, memo)
        result._copied = memo
        result._originals = [
            t for t in self._leaves() if t.requires_grad or type(t) is nn.Parameter
        ]
        return result

    def require_own_tensors(self) -> None:
        """Refuse a copy that still reads a parameter of its original, as through a helper."""
        if not self._copied:
            return
        originals = set(map(id, self._originals))
        if any(id(t) in originals or self._copied.get(id(t), t) is not t for t in self._leaves()):
            raise RuntimeError(
                f"This copy of {self.name} still reads the original's parameters, through a global "
                "name, a helper or a container. Give to_ufl a module that holds them."
            )
        self._copied = {}
        self._originals = []

    def _leaves(self) -> list[Tensor]:
        """The tensors that the function reads, and those from which they were computed."""
        return [tensor for own in self.tensors() for tensor in (own, *leaves_of(own))]

    def at_samples(self) -> Tensor:
        """All results at made-up operands, as one vector."""
        operands = [_sample(shape) for shape in self.operand_shapes]
        return torch.cat([y.detach().flatten() for y in self._results(operands)])

    @unwatched()
    def tensors(self) -> list[Tensor]:
        """Those that the function reads now, which ``functional_call`` may have put in place."""
        read = tensors_read(self.at_samples)
        # The function's own transforms wrap its operands, which then seem to come from outside.
        return list(filter(is_eager, read)) if self.uses_transforms else read

    def shape(self, which: Partial) -> Shape:
        """The result's axes at a point, followed by those of each operand of the derivative."""
        return sum((self.operand_shapes[k] for k in which.along), self.result_shapes[which.result])

    def __call__(self, which: Partial, x: Tensor) -> Tensor:
        """``(n, *shape)``. It is differentiable only if the function's own results would be."""

        def result(*operands: Tensor) -> Tensor:
            y = self._results(operands)[which.result]
            if y.shape[1:] != self.result_shapes[which.result]:
                raise ValueError(
                    f"{self.name} gave the shape {tuple(y.shape)} for {len(x)} points, but at "
                    f"first {self.result_shapes[which.result]} for each point."
                )
            return y

        return pointwise_derivative(result, which.along, self._operands(x))

    @unwatched()
    def check(self, which: Partial, x: Tensor, needs_gradient: bool) -> None:
        """Raise a ``ValueError`` if a result at these points, or its gradient, would be wrong."""
        if not len(x):
            return
        batch = self._some(x)
        self._require_pointwise(batch)
        with Watcher() as watcher:
            self._results(self._operands(batch))
        # Only the first derivative of eigenvalues needs no gap. A gradient may get a second one.
        orders_without_gap = 0 if watcher.saw_vectors else 1
        if watcher.saw_values and (needs_gradient or len(which.along) > orders_without_gap):
            self._require_gaps(x.detach())
        for order, operand in enumerate(which.along):
            self._require_slopes(which._replace(along=which.along[:order]), [operand], batch)
        if needs_gradient:
            self._require_slopes(which, range(len(self.operand_shapes)), batch)

    @unwatched()
    def check_second_derivatives(self, which: Partial, x: Tensor) -> None:
        """The same for the result's second derivatives, which ``check`` leaves out."""
        if not len(x):
            return
        batch = self._some(x)
        numbers = range(len(self.operand_shapes))
        for number in numbers:
            self._require_slopes(which._replace(along=(*which.along, number)), numbers, batch)
        self.check_parameters(which, batch, order=2)

    @unwatched()
    def check_parameters(self, which: Partial, x: Tensor, order: int = 1) -> None:
        """The same for a derivative in the tensors that the function reads."""
        if not len(x):
            return
        batch = self._some(x)
        tensors = [t for t in self.tensors() if t.requires_grad and t.is_floating_point()]
        weights = irregular(len(batch) * math.prod(self.shape(which))).to(x.device)

        def weighted() -> Tensor:
            return self(which, batch).flatten() @ weights

        if (
            tensors
            and all(map(is_eager, tensors))
            and has_wrong_derivative(weighted, tensors, order)
        ):
            raise ValueError(
                f"Autograd's derivative of order {len(which.along) + order} of {self.name} in its "
                "parameters disagrees with differences. Does it read one both with and without "
                "detach or no_grad, or end an inner solve with too few differentiable steps?"
            )

    def _some(self, x: Tensor) -> Tensor:
        """A few rows, without a graph: where each operand is extreme, and evenly spread ones."""
        x = x.detach()
        norms = [own.reshape(len(x), -1).norm(dim=1) for own in self._operands(x)]
        extremes = [norm.argmax() for norm in norms] + [norm.argmin() for norm in norms]
        first = torch.stack(extremes[: SAMPLE_POINTS // 2])
        others = torch.linspace(0, len(x) - 1, SAMPLE_POINTS - len(first)).long()
        return x[torch.cat([first, others.to(x.device)])]

    def _require_gaps(self, x: Tensor) -> None:
        """Refuse eigenvalues that are almost equal, at any point."""
        with Watcher() as watcher:
            for piece in x.split(POINTS_PER_CALL):
                self._results(self._operands(piece))
        if watcher.smallest_gap < _SMALLEST_GAP:
            raise ValueError(
                f"{self.name} has eigenvalues or singular values that are almost equal at some "
                "point, where PyTorch's derivatives are wrong. Write it in invariants."
            )

    def _require_slopes(self, which: Partial, numbers: Sequence[int], x: Tensor) -> None:
        """Compare autograd's derivatives in some operands with differences."""

        def entries(rows: Tensor) -> Tensor:
            return self(which, rows).reshape(len(rows), -1)

        def test_of_sum(weights: Tensor) -> Callable[[Tensor], bool]:
            """Whether the slope of the entries' weighted sum is wrong along a direction."""

            def weighted(rows: Tensor) -> Tensor:
                return entries(rows) @ weights

            y, gradient = value_and_gradient(weighted, x)
            return lambda d: has_wrong_slope(weighted, x, d, y, (gradient * d).sum(1))

        plain = irregular(math.prod(self.shape(which)))
        is_wrong = test_of_sum(plain)
        operands = self._operands(x)
        changes = [(k, change) for k in numbers for change in directions_for(operands[k])]
        for number, change in changes:
            before = sum(map(math.prod, self.operand_shapes[:number]))
            direction = nn.functional.pad(change, (before, self.size - before - change.shape[1]))
            small = weights_of_small_entries(entries, plain, x, direction)
            if is_wrong(direction) or (small is not None and test_of_sum(small)(direction)):
                raise ValueError(
                    f"Autograd's derivative of order {len(which.along) + 1} of {self.name} in "
                    f"operand {number} disagrees with differences. Does it use detach, no_grad, "
                    "NumPy or once_differentiable, or an operation that PyTorch differentiates "
                    "wrongly? Or does it lie exactly on a kink, as relu(x) - relu(-x) at 0?"
                )

    def _require_pointwise(self, batch: Tensor) -> None:
        """Refuse a function whose results at some of these points follow the others'.

        The smaller and the larger half of the operands are each evaluated alone, and so are the two
        at each end. That shows a maximum, a minimum, or a branch for the whole batch. One half is
        reversed, which shows a dependence on the order.
        """
        order = batch.abs().sum(1).argsort()
        middle = SAMPLE_POINTS // 2
        together = self._results(self._operands(batch))

        def differ(rows: Tensor) -> bool:
            alone = self._results(self._operands(batch[rows]))
            return any(
                ((a[rows] - b).abs() > _MIXING * a.nan_to_num().abs().max()).any()
                for a, b in zip(together, alone)
            )

        parts = order[: middle + 1].flip(0), order[middle:], order[:2], order[-2:]
        if not any(map(differ, parts)):
            return
        if differ(torch.arange(SAMPLE_POINTS)):
            raise ValueError(
                f"{self.name} is random, or changes itself. Does it have dropout or spectral_norm, "
                "and need its eval()?"
            )
        raise ValueError(
            f"{self.name} mixes points: its result at one changes with the operands at others. "
            "Does a sum, a mean or a norm lack its dim, or does it normalise a batch?"
        )

    def not_finite(self, which: Partial, x: Tensor, y: Tensor) -> str | None:
        """In words, where ``y`` is not finite, if it is anywhere."""
        x, y = (torch.func.debug_unwrap(tensor.detach()) for tensor in (x, y))
        if y.sum().isfinite() or y.isfinite().all():
            return None
        what = f"A derivative of {self.name}" if which.along else f"The result of {self.name}"
        message = f"{what} is NaN or infinite"
        if x.ndim == 2 and len(x) == len(y):
            first = y.reshape(len(y), -1).isfinite().all(1).int().argmin()
            operands = [operand[0].tolist() for operand in self._operands(x[first][None])]
            message += f", for instance at the operands {operands}"
        if which.along:
            message += f". {HOW_TO_KEEP_FINITE}"
        return f"{message}."

    def _operands(self, x: Tensor) -> list[Tensor]:
        columns = x.split(list(map(math.prod, self.operand_shapes)), 1)
        return [c.reshape(len(x), *shape) for c, shape in zip(columns, self.operand_shapes)]

    def _results(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        # The function may write into its arguments, or differentiate in them.
        with torch.enable_grad(), Replacing():
            results = self.function(*(operand.clone() for operand in operands))
        return self._checked(results, len(operands[0]))

    def _checked(self, results: Tensor | Sequence[Tensor], count: int) -> Sequence[Tensor]:
        listed = cast("list[Tensor]", results if isinstance(results, tuple | list) else [results])
        for y in listed:
            if not isinstance(y, Tensor):
                raise TypeError(f"{self.name} must give tensors, but gave a {type(y).__name__}.")
            if y.shape[:1] != (count,):
                raise ValueError(
                    f"{self.name} gave the shape {tuple(y.shape)} for {count} points. Its first "
                    "axis must be that of the points."
                )
            if y.dtype != torch.float64:
                raise ValueError(f"{self.name} must give float64, but gave {y.dtype}.")
        return listed


def _copy_with_closure(f: T, memo: dict[int, object]) -> T:
    """Like ``deepcopy``, which would leave a lambda with the original modules and tensors."""
    if not isinstance(f, types.FunctionType):
        return copy.deepcopy(f, memo)
    if id(f) not in memo:
        cells = tuple(types.CellType() for _ in f.__closure__ or ())
        memo[id(f)] = result = types.FunctionType(
            f.__code__, f.__globals__, f.__name__, None, cells
        )

        def copied(held: object) -> object:
            is_state = isinstance(held, nn.Module | Tensor | types.FunctionType | types.MethodType)
            return _copy_with_closure(held, memo) if is_state else held

        result.__defaults__ = tuple(map(copied, f.__defaults__ or ()))
        result.__kwdefaults__ = {k: copied(v) for k, v in (f.__kwdefaults__ or {}).items()}
        for cell, original in zip(cells, f.__closure__ or ()):
            cell.cell_contents = copied(original.cell_contents)
    return cast(T, memo[id(f)])


def _sample(shape: Shape) -> Tensor:
    """Operands at which most laws are defined: positive numbers, and matrices near the identity."""
    base = torch.full(shape, 0.5, dtype=torch.float64)
    if len(shape) == 2 and shape[0] == shape[1]:
        base = torch.eye(shape[0], dtype=torch.float64) + 0.01
    x = torch.stack([base * (1 + 0.01 * k) for k in range(SAMPLE_POINTS)])
    # The function may differentiate in it. Adding 0 makes it no leaf, so it may also write into it.
    return x if transform_depth() else x.requires_grad_() + 0
