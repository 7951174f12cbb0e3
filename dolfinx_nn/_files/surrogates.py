"""A surrogate as the header and arrays of its trunk, and some more."""

from __future__ import annotations

import torch

from dolfinx_nn._files import networks
from dolfinx_nn._files.container import Contents, FileError, checked
from dolfinx_nn._files.networks import Reader
from dolfinx_nn._surrogates.branch import KernelBranch
from dolfinx_nn._surrogates.surrogate import Surrogate

_DATA = ("snapshot_parameters", "snapshot_weights", "logarithmic")


def pack(model: Surrogate) -> Contents:
    """The header and the arrays."""
    header, arrays, rows = networks.pack(model.trunk)
    state = {f"branch.{name}": tensor for name, tensor in model.branch.state_dict().items()}
    data = model.snapshot_parameters, model.snapshot_weights, model.scaling.logarithmic
    state |= dict(zip(_DATA, data))
    own = type(model.branch) is KernelBranch
    header |= {"kind": "surrogate", "error": model.leave_one_out_error}
    header["branch"] = None if own else type(model.branch).__name__
    arrays |= {name: t.numpy(force=True).reshape(t.shape or 1) for name, t in state.items()}
    return Contents(header, arrays, rows)


def unpack(reader: Reader) -> Surrogate:
    """The surrogate. A user's own branch gets its weights loaded."""
    file, trunk, branch = reader.source, networks.unpack(reader), reader.modules.get("branch")
    mu = checked(file.rows(_DATA[0]), "float32 float64", (None, None))
    weights = checked(
        file.rows(_DATA[1]), "float32 float64", (len(mu), len(trunk.coefficients) - 1)
    )
    logarithmic = checked(file.rows(_DATA[2]), "bool", mu.shape[1:])
    if not (len(mu) and trunk.coefficients.ndim == 2):
        raise ValueError("it has no snapshots or no modes")
    if branch is None:
        if file.header["branch"] is not None:
            raise FileError(
                f"The branch of {file.path} is a {file.header['branch']}, of which a file holds "
                "the weights and no code. Make such a module, and use load(path, branch=...)."
            )
        checked(file.rows("branch.basis"), "float64", (len(mu), len(mu)))
        branch = KernelBranch(len(mu), mu.shape[1], weights.shape[1])
    state = {k[7:]: torch.from_numpy(file.rows(k)) for k in file.shapes if k.startswith("branch.")}
    try:
        branch.load_state_dict(state)
    except RuntimeError as error:
        raise FileError(f"The branch does not fit the weights in {file.path}: {error}") from error
    return Surrogate(trunk, branch, mu, weights, logarithmic, float(file.header["error"]))
