"""Record a function of tensors in an ONNX graph, while it runs on tensors without data.

PyTorch's own exporter takes 7 ms for each operation, mostly to reason about symbolic lengths, and a
model has thousands. Here a length that varies is a large prime instead, so a size names its
symbolic value by its factors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dolfinx_nn._core.inputs import unnested
from dolfinx_nn._core.pytorch import DispatchMode, exporting, fake_mode, untraced
from dolfinx_nn._core.search.tensor.loops import EXECUTOR, Executor, Method
from dolfinx_nn._core.space import MAX_ENTRIES
from dolfinx_nn._core.symbolic.interpreter import Program
from dolfinx_nn._io.onnx import arithmetic, indexing  # noqa: F401 (they register their rules)
from dolfinx_nn._io.onnx.decompositions import decompose
from dolfinx_nn._io.onnx.graph import FOREVER, OnnxGraph, Value
from dolfinx_nn._io.onnx.rules import RULES, Complex, apply_complex, apply_program

_META = torch.device("meta")
_QUESTIONS = ("_has_same_storage_numel", "device", "is_same_size")
_ASSERTIONS = ("_assert_async", "_assert_tensor_metadata", "_linalg_check_errors")
_WIDENED = {
    "float16": "float32",
    "bfloat16": "float32",
    "int8": "int32",
    "uint8": "int32",
    "int16": "int32",
}


class _AtenOperator(Protocol):
    """One of PyTorch's operators, as a dispatch mode gets it."""

    __name__: str

    def __call__(self, *args: object, **kwargs: object) -> object: ...

    def decompose(self, *args: object, **kwargs: object) -> object: ...


class _Binding(NamedTuple):
    """A tensor's value, and how often its memory had been written to when it got that value."""

    value: Value | Complex
    writes: int


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Record the operations and the loops of the block.

    Raises:
        ValueError: If one of them has no form in ONNX.
    """
    token = EXECUTOR.set(Executor(recorder.run, recorder.loop, recorder.branch))
    try:
        with torch.inference_mode(False), torch.no_grad(), exporting(), recorder:
            yield
    except NotImplementedError as error:
        raise ValueError(f"The model cannot be written in ONNX, since it uses {error}.") from error
    finally:
        EXECUTOR.reset(token)


class Recorder(DispatchMode):
    """While it is active, operations on its tensors go into the graph, and others are just run.

    What cannot be recorded raises a ``NotImplementedError`` that names it.

    Attributes:
        graph: Where they go.
        sizes: The sizes of all tensors that any operator was given, and all integers.
        epsilon: That of the coarsest type to which a recorded number was rounded.
    """

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__()
        self.graph = graph
        self.sizes: set[int] = set()
        self.epsilon = torch.finfo(torch.float64).eps
        self._fake = fake_mode()
        self._bindings = WeakIdKeyDictionary()
        self._writes = Counter[object]()
        self._lengths: dict[int, Value] = {}

    def new_length(
        self, value: Value, above: int = MAX_ENTRIES, avoid: Collection[int] = ()
    ) -> int:
        """A new prime, which stands for a scalar value and divides no number in ``avoid``."""
        prime = next(
            number
            for number in count(max([above, *self._lengths]) + 1)
            if all(size % number for size in avoid if size) and _is_prime(number)
        )
        self._lengths[prime] = value
        return prime

    def tensor(self, value: Value | Complex, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor that stands for a value."""
        with untraced(), self._fake:
            tensor = torch.empty(shape, dtype=dtype)
        self._bind(tensor, value)
        return tensor

    def value(self, tensor: Tensor) -> Value | Complex:
        """The value of any tensor."""
        if tensor in self._bindings:
            value, writes = self._bindings[tensor]
            if writes != self._writes[tensor.untyped_storage()]:
                raise NotImplementedError("an assignment to a part of a tensor")
            return value
        with untraced():
            half = tensor.is_floating_point() and tensor.element_size() == 2
            array = (tensor.float() if half else tensor).numpy(force=True)
        if tensor.is_complex():
            return Complex(self.graph.constant(array.real), self.graph.constant(array.imag))
        return self.graph.cast(self.graph.constant(array), _dtype_in_file(tensor))

    def real_value(self, tensor: Tensor) -> Value:
        """The value of a tensor that is not complex."""
        value = self.value(tensor)
        assert isinstance(value, Value)
        return value

    def run(self, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Record a straight-line program, without a call of PyTorch for each step."""
        shape = np.broadcast_shapes(*{tuple(tensor.shape) for tensor in inputs})
        results = apply_program(self.graph, program, list(map(self.real_value, inputs)))
        return [self.tensor(value, shape, torch.float64) for value in results]

    def loop(
        self,
        condition: Callable[..., Tensor],
        body: Callable[..., tuple[Tensor, ...]],
        state: tuple[Tensor, ...],
        given: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:
        """Record a loop. Both functions take the state's tensors, then the given ones."""

        def tensors(values: list[Value]) -> tuple[Tensor, ...]:
            return tuple(self.tensor(v, t.shape, t.dtype) for v, t in zip(values, state))

        def step(_: Value, now: list[Value]) -> list[Value]:
            new = body(*tensors(now), *given)
            return list(map(self.real_value, (condition(*new, *given), *new)))

        going = self.real_value(condition(*state, *given))
        return tensors(self.graph.loop(FOREVER, going, list(map(self.real_value, state)), step))

    def branch(self, condition: Tensor, first: Method, second: Method) -> Tensor:
        """Record a choice between two functions, whose results have one shape."""
        results: list[Tensor] = []

        def parts(method: Method) -> list[Value]:
            results.append(method())
            value = self.value(results[-1])
            return list(value) if isinstance(value, Complex) else [value]

        going = self.real_value(condition)
        chosen = self.graph.branch(going, lambda: parts(first), lambda: parts(second))
        y = results[0]
        return self.tensor(Complex(*chosen) if y.is_complex() else chosen[0], y.shape, y.dtype)

    def __torch_dispatch__(
        self,
        operator: _AtenOperator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = operator.__name__.partition(".")[0]
        kwargs = kwargs or {}
        if name in _ASSERTIONS:
            return None
        given = unnested([args, [*kwargs.values()]])
        for item in given:
            if isinstance(item, Tensor):
                self.sizes.update(item.shape)
            elif isinstance(item, int):
                self.sizes.add(item)
        if name in _QUESTIONS or not any(map(self._varies, given)):
            return operator(*args, **kwargs)
        if _META in (item.device if isinstance(item, Tensor) else item for item in given):
            # Forward mode works out some shapes on this device.
            with self._fake:
                return operator(*args, **kwargs)
        with self:
            if name.endswith("_") and not name.endswith("__"):
                return self._record_in_place(name[:-1], args, kwargs)
            result = operator.decompose(*args, **kwargs)
            if result is NotImplemented:
                result = decompose(operator, name, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._record(operator, name, args, kwargs)

    def _record(
        self,
        operator: _AtenOperator,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Apply an operator's rule."""
        values = [self._argument(given) for given in args]
        options = {key: self._argument(given) for key, given in kwargs.items()}
        operands = [given for given in unnested(args) if isinstance(given, Tensor)]
        if name == "nonzero":
            rows = cast(Value, RULES[name](self.graph, None, *values))
            shape = self.new_length(self.graph.size(rows, 0)), operands[0].ndim
            return self.tensor(rows, shape, torch.int64)
        with self._fake:
            if name == "cumsum":
                # PyTorch would find the shape of a cumulative sum through a square matrix.
                result: object = operands[0] + torch.ops.aten.sum(operands[0], **kwargs)
            else:
                result = operator(*args, **kwargs)
        tensors = cast(list[Tensor], unnested(result))
        first = tensors[0]
        if first.is_floating_point() and not _has_points(first) and any(map(_has_points, operands)):
            raise NotImplementedError("a number that depends on several points")
        if name == "_to_copy" and _epsilon(first) > _epsilon(operands[0]) > 0.0:
            self.epsilon = max(self.epsilon, _epsilon(first))
        like = self._described(Value(""), first)
        if first.is_complex():
            found = apply_complex(self.graph, name, like, values, options)
        else:
            found = RULES[name](self.graph, like, *values, **options)
        for tensor, value in zip(tensors, found if isinstance(found, list) else [found]):
            self._bind(tensor, value)
        return result

    def _record_in_place(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Tensor:
        """Other views of the target's memory become unusable."""
        target = cast(Tensor, args[0])
        result = getattr(torch.ops.aten, name)(*args, **kwargs).to(target.dtype)
        if target not in self._bindings or result.shape != target.shape:
            raise NotImplementedError(f"PyTorch's operator {name}_ in place")
        value = self.value(result)
        self._writes[target.untyped_storage()] += 1
        self._bind(target, value)
        return target

    def _varies(self, given: object) -> bool:
        if isinstance(given, Tensor):
            return given in self._bindings
        return isinstance(given, int) and self._is_length(given)

    def _is_length(self, number: int) -> bool:
        return 0 < number < FOREVER and any(number % prime == 0 for prime in self._lengths)

    def _argument(self, given: object) -> object:
        if isinstance(given, list | tuple):
            return list(map(self._argument, given))
        return self.value(given) if isinstance(given, Tensor) else given

    def _size(self, number: int) -> Value | int:
        """A size as a product of a constant and lengths that vary."""
        if not self._is_length(number):
            if number > MAX_ENTRIES // 2:
                raise NotImplementedError("a size that is no multiple of the number of points")
            return number
        prime = next(prime for prime in self._lengths if number % prime == 0)
        if number == prime:
            return self._lengths[prime]
        return self.graph("Mul", self._lengths[prime], self._size(number // prime))

    def _described(self, value: Value, tensor: Tensor) -> Value:
        """A value with a tensor's type and shape."""
        shape = tuple(map(self._size, tensor.shape))
        return replace(value, dtype=_dtype_in_file(tensor), shape=shape)

    def _bind(self, tensor: Tensor, value: Value | Complex) -> None:
        if isinstance(value, Complex):
            value = Complex(*(self._described(part, tensor) for part in value))
        else:
            value = self._described(value, tensor)
        self._bindings[tensor] = _Binding(value, self._writes[tensor.untyped_storage()])


def _dtype_in_file(tensor: Tensor) -> np.dtype:
    """Types narrower than 32 bits are widened, since ONNX Runtime has few operators for them."""
    name = str(tensor.dtype.to_real()).removeprefix("torch.")
    return np.dtype(_WIDENED.get(name, name))


def _is_prime(number: int) -> bool:
    return bool((number % np.arange(2, math.isqrt(number) + 1)).all())


def _has_points(tensor: Tensor) -> bool:
    return max(tensor.shape, default=0) > MAX_ENTRIES


def _epsilon(tensor: Tensor) -> float:
    """The precision of a tensor's type; zero for integers."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return torch.finfo(tensor.dtype).eps if inexact else 0.0
