"""The kinds of model that a file can hold."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from dolfinx_nn._io import layers, networks, results, surrogates, wrappers
from dolfinx_nn._io.container import Contents, FileError, Header
from dolfinx_nn._io.modules import (
    check_outputs,
    given_module,
    load_module_state,
    module_state,
    reproducible_outputs,
)
from dolfinx_nn._io.networks import Reader, apply_settings, settings
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.corrected import SAMPLED_INPUTS, Corrected
from dolfinx_nn._models.expression import Expression
from dolfinx_nn._models.fields import Fields
from dolfinx_nn._models.model import Model
from dolfinx_nn._models.network import Network
from dolfinx_nn._models.series import Series
from dolfinx_nn._models.tags import Tags
from dolfinx_nn._models.wrapper import Wrapper
from dolfinx_nn._reduced.family import OutputField
from dolfinx_nn._reduced.surrogate import Surrogate

T = TypeVar("T", bound=nn.Module)
W = TypeVar("W", bound=Wrapper)


@dataclass(frozen=True)
class UserModule(Generic[T]):
    """Where a kind of model can hold a module of the user's.

    Attributes:
        name: The attribute. The option of ``load`` has that name too, and so has the header's entry
            with the module's class.
        sample: Gives the module's outputs for some inputs that the model's file determines.
    """

    name: str
    sample: Callable[[T], Tensor]


@dataclass(frozen=True)
class Kind(Generic[T]):
    """One row of the table of stored kinds.

    Attributes:
        model: A class.
        pack: Turns it into plain data.
        unpack: Makes it from a file.
        module: The place for a module of the user's, if it has one.
    """

    model: type[T]
    pack: Callable[[T], Contents]
    unpack: Callable[[Reader], nn.Module]
    module: UserModule[T] | None = None


def wrapping(model: type[W]) -> Kind[W]:
    """The row of a class that is made by ``model(inner)`` and ``load_state_dict``."""

    def pack(wrapper: W) -> Contents:
        inner = _pack_inner(wrapper)
        state = wrappers.own_state(wrapper, f"wrapper.{len(inner.header['inner'])}.")
        return inner.join(Contents(settings(wrapper), state))

    def unpack(reader: Reader) -> W:
        prefix = f"wrapper.{len(reader.header['inner'])}."
        wrapper = wrappers.rebuilt(model, _unpack_inner(reader), reader.source, prefix)
        return apply_settings(wrapper, reader.header)

    return Kind(model, pack, unpack)


def _pack_inner(wrapper: Wrapper) -> Contents:
    """The model within a wrapper.

    The header's ``inner`` lists the kinds within it, from the outside in. ``inner.n`` has
    the name and the settings of the model that is made of the last ``n`` of those.
    """
    inner = _pack_kind(wrapper.inner)
    within = [inner.header["kind"], *inner.header.get("inner", [])]
    header = {"inner": within, f"inner.{len(within)}": settings(wrapper.inner)}
    return inner.join(Contents(header, {}))


def _unpack_inner(reader: Reader) -> Model:
    within = reader.header["inner"]
    inner_reader = copy.copy(reader)
    inner_reader.header = reader.header | reader.header[f"inner.{len(within)}"]
    inner_reader.header["inner"] = within[1:]
    return _unpack_model(inner_reader, within[0])


def _pack_corrected(model: Corrected) -> Contents:
    """The field or surrogate, and the weights of the module as they are and as they were."""
    header = settings(model)
    header["model"] = type(model.model).__name__
    if isinstance(model.net, Network | Surrogate) and "t" not in model.net.arguments:
        inner = _pack_kind(model.net)
        header["parametric"] = isinstance(model.net, Surrogate)
    else:
        inner = _pack_inner(model)
    state = module_state(model.model, "model.") | module_state(model.start, "start.")
    return inner.join(Contents(header, state))


def _unpack_corrected(reader: Reader) -> Corrected:
    module = given_module(reader, "model", reader.header["model"])
    if "parametric" in reader.header:
        net = _unpack_model(reader, "surrogate" if reader.header["parametric"] else "network")
    else:
        net = _unpack_inner(reader)
    if net.is_shard:
        raise FileError(f"{reader.source.path} holds a model without shards. Load it without comm.")
    model = Corrected(net, module)
    load_module_state(model.model, reader.source, "model.")
    load_module_state(model.start, reader.source, "start.")
    return apply_settings(model, reader.header)


def _sample_branch(model: Surrogate) -> Tensor:
    return model.weights(model.snapshot_parameters[:SAMPLED_INPUTS])


_SURROGATE = Kind(
    Surrogate, surrogates.pack, surrogates.unpack, UserModule("branch", _sample_branch)
)

KINDS: dict[str, Kind] = {
    "network": Kind(Network, networks.pack, networks.unpack),
    "expression": Kind(Expression, results.pack, results.unpack),
    "series": Kind(Series, results.pack, results.unpack),
    "fields": Kind(Fields, results.pack, results.unpack),
    "tags": Kind(Tags, results.pack, results.unpack),
    "layered": Kind(Layered, layers.pack, layers.unpack),
    "surrogate_in_time": _SURROGATE,
    "surrogate": _SURROGATE,
    "surrogate_output": Kind(OutputField, surrogates.pack_output, surrogates.unpack_output),
    "corrected": Kind(
        Corrected, _pack_corrected, _unpack_corrected, UserModule("model", Corrected.sample_module)
    ),
}


def pack(model: nn.Module) -> Contents:
    """Any model as plain data."""
    model = model.for_saving() if isinstance(model, Model) else model
    contents = _pack_kind(model)
    user_parts = list(_user_parts(model, contents.header))
    if user_parts or "inner" in contents.header:
        contents.header["eval"] = [name for name, m in model.named_modules() if not m.training]
    for part, module in user_parts:
        outputs = _sample(part, module)
        if outputs is not None:
            contents.arrays[f"check.{module.name}"] = outputs
    return contents


def unpack(reader: Reader) -> nn.Module:
    """The model of a file."""
    model = _unpack_kind(reader, reader.header["kind"])
    for part, module in _user_parts(model, reader.header):
        if f"check.{module.name}" in reader.source.shapes:
            outputs = _sample(part, module)
            if outputs is not None:
                check_outputs(part.get_submodule(module.name), outputs, reader.source, module.name)
    if "eval" in reader.header:
        for path, part in model.named_modules():
            part.training = path not in reader.header["eval"]
    return model


def user_modules(model: nn.Module, header: Header) -> dict[str, nn.Module]:
    """The modules in a model that ``load`` needs for its file, by the names of the options."""
    return {m.name: part.get_submodule(m.name) for part, m in _user_parts(model, header)}


def user_class(header: Header) -> str | None:
    """The name of the class of the user's module, if the file cannot be loaded without one."""
    for name in [header["kind"], *header.get("inner", [])]:
        kind = KINDS.get(name)
        if kind is not None and kind.module is not None and header.get(kind.module.name):
            return header[kind.module.name]
    return None


def _pack_kind(model: nn.Module) -> Contents:
    """The contents by the row of the model's class, or of its closest parent that has one."""
    names = {kind.model: name for name, kind in KINDS.items()}
    if isinstance(model, Surrogate) and model.timeline is not None:
        names[Surrogate] = "surrogate_in_time"
    for cls in type(model).__mro__:
        if cls in names:
            _check_not_overridden(type(model), cls)
            return KINDS[names[cls]].pack(model).join(Contents({"kind": names[cls]}, {}))
    if isinstance(model, Model):
        raise TypeError(
            f"{type(model).__name__} is no stored kind, and a file holds no code, such as that of "
            "to_ufl. Save its state_dict. A new kind of model needs a row in KINDS."
        )
    raise TypeError(
        f"Expected a model of dolfinx_nn, not {type(model).__name__}. Other modules are saved by "
        "their state_dict."
    )


def _check_not_overridden(cls: type, stored: type) -> None:
    """Refuse a subclass that may compute something else than the stored class does."""
    for subclass in cls.__mro__[: cls.__mro__.index(stored)]:
        own = vars(subclass)
        methods = [name for name in ("forward", "grad", "call", "evaluate") if name in own]
        if methods and not own.get("equals_parent"):
            raise TypeError(
                f"Nothing is saved: the file would load as {stored.__name__}, without the "
                f"{methods[0]} of {subclass.__name__}. Save its state_dict instead."
            )


def _user_parts(model: nn.Module, header: Header) -> Iterator[tuple[nn.Module, UserModule]]:
    """The model and those that it is built around, if they hold a module of the user's."""
    for kind in dict.fromkeys(KINDS.values()):
        if kind.module is not None and isinstance(model, kind.model):
            if header.get(kind.module.name):
                yield model, kind.module
    if isinstance(model, Wrapper):
        yield from _user_parts(model.inner, header)


def _sample(model: nn.Module, module: UserModule) -> np.ndarray | None:
    return reproducible_outputs(model.get_submodule(module.name), partial(module.sample, model))


def _unpack_kind(reader: Reader, kind: str) -> nn.Module:
    if kind not in KINDS:
        raise FileError(
            f"{reader.source.path} holds a model of the kind {kind!r}, which this release does not "
            "know. If a newer one wrote it, upgrade dolfinx_nn."
        )
    return KINDS[kind].unpack(reader)


def _unpack_model(reader: Reader, kind: str) -> Model:
    model = _unpack_kind(reader, kind)
    if not isinstance(model, Model):
        raise ValueError(f"a model of kind {kind!r} is out of place")
    return model
