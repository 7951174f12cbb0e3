"""A parametric model whose trunk is the exact network of a reduced basis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dolfinx_nn._inputs import as_tensor
from dolfinx_nn._models.network import Network
from dolfinx_nn._optional import needs_dolfinx
from dolfinx_nn._surrogates.branch import Scaling


class Surrogate(nn.Module):
    """``mean(x) + sum(branch(mu)[k] * mode[k](x))``. :meth:`from_snapshots` makes one.

    Attributes:
        trunk: The frozen network of the snapshots' mean, followed by their POD modes.
        branch: From ``(m, nparameters)`` :meth:`scaled` parameters to ``(m, rank)`` weights. Any
            module can take its place.
        snapshot_parameters: ``(nsnapshots, nparameters)``.
        snapshot_weights: ``(nsnapshots, rank)``: what the branch should give for those.
        leave_one_out_error: The root mean square, over the snapshots, of the relative error when
            the first branch is fitted without that snapshot.
    """

    snapshot_parameters: Tensor
    snapshot_weights: Tensor

    def __init__(
        self,
        trunk: Network,
        branch: nn.Module,
        mu: Any,
        weights: Any,
        logarithmic: Any,
        error: float,
    ) -> None:
        super().__init__()
        self.trunk, self.branch = trunk.requires_grad_(False), branch
        self.register_buffer("snapshot_parameters", torch.as_tensor(mu))
        self.register_buffer("snapshot_weights", torch.as_tensor(weights))
        self.scaling = Scaling(self.snapshot_parameters, torch.as_tensor(logarithmic))
        self.leave_one_out_error = error

    @classmethod
    def from_snapshots(
        cls,
        parameters: Any,
        snapshots: Sequence[Any],
        *,
        bcs: Sequence[Any] = (),
        tol: float = 1e-6,
        norm: str = "H1",
    ) -> Surrogate:
        """Build a surrogate that reproduces solved Functions. Collective; needs DOLFINx.

        Args:
            parameters: ``(nsnapshots, nparameters)``, or ``(nsnapshots,)``. The same on all ranks.
            snapshots: Functions on one space.
            bcs: Dirichlet conditions, whose DOFs no training can then move.
            tol: The relative error with which each snapshot is reproduced. It sets the rank.
            norm: ``"H1"`` or ``"L2"``: the inner product of the modes, and the norm of errors.

        Raises:
            ValueError: If the snapshots' values on the DOFs of ``bcs`` vary, or parameters repeat.
        """
        with needs_dolfinx("from_snapshots"):
            from dolfinx_nn._dolfinx.reduce.snapshots import from_snapshots
        return cls(*from_snapshots(parameters, snapshots, bcs, tol, norm))

    @property
    def rank(self) -> int:
        """Number of modes."""
        return self.snapshot_weights.shape[1]

    def scaled(self, mu: Any) -> Tensor:
        """``(m, nparameters)``: parameters as the branch gets them, the snapshots' in [-1, 1]."""
        seen = self.snapshot_parameters
        given = as_tensor(mu).to(seen)
        given = given[:, None] if given.ndim == 1 == seen.shape[1] else given
        if given.shape[1:] != seen.shape[1:]:
            raise ValueError(f"mu must have shape (m, {seen.shape[1]}), not {tuple(given.shape)}.")
        return self.scaling(given)

    def weights(self, mu: Any) -> Tensor:
        """``(m, rank)``: the weights of the modes."""
        z = self.scaled(mu)
        w = self.branch(z.to(next(self.branch.parameters(), z).dtype))
        if w.shape != (len(z), self.rank):
            raise ValueError(
                f"The branch must give shape {(len(z), self.rank)}, not {tuple(w.shape)}."
            )
        return w

    def coefficients(self, mu: Any) -> Tensor:
        """``(m, ndofs)``: the DOF values of the fields."""
        return self._combine(mu, self.trunk.effective())

    def forward(self, mu: Any, x: Any) -> Tensor:
        """``(len(mu), ..., *value_shape)``: the fields at ``(..., gdim)`` points."""
        probe, points = self.trunk.at(x), as_tensor(x).shape[:-1].numel()
        # Combine first or evaluate first, whichever is less work.
        if len(mu) <= self.rank and len(mu) * self.trunk.space.ndofs < 16 * points:
            return probe.points.finish(
                probe.points.field(self.trunk.basis, self.coefficients(mu), 0),
                self.trunk.value_shape,
                0,
            )
        return self._combine(mu, probe())

    def at(self, x: Any) -> Callable[[Any], Tensor]:
        """Evaluate the trunk once, as it is now. The result maps ``mu`` to ``self(mu, x)``."""
        modes = self.trunk(x)
        return lambda mu: self._combine(mu, modes)

    def extra_repr(self) -> str:
        """Describe the surrogate."""
        return f"rank={self.rank}, leave_one_out_error={self.leave_one_out_error:.1e}"

    def _combine(self, mu: Any, modes: Tensor) -> Tensor:
        flat, w = modes.unsqueeze(-1).flatten(1), self.weights(mu).to(modes.dtype)
        return torch.addmm(flat[0], w, flat[1:]).reshape(w.shape[:1] + modes.shape[1:])
