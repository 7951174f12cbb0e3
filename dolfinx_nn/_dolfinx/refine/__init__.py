"""Geometric refinement of a distributed simplicial mesh towards some of its vertices."""

from dolfinx_nn._dolfinx.refine.driver import Refinement, refine_geometric

__all__ = ["Refinement", "refine_geometric"]
