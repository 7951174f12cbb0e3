# The public names. Type checkers read this file, and the package imports from it on first use.
from ._dolfinx.convert.api import to_torch as to_torch
from ._dolfinx.convert.entities import entities as entities
from ._dolfinx.interpolate.api import to_function as to_function
from ._dolfinx.refine.driver import Refinement as Refinement
from ._dolfinx.refine.driver import refine_geometric as refine_geometric
from ._dolfinx.refine.singularities import singularities as singularities
from ._dolfinx.results.api import read_result as read_result
from ._dolfinx.solve.residual import residual_loss as residual_loss
from ._dolfinx.solve.solver import Solver as Solver
from ._dolfinx.verify import verify as verify
from ._dolfinx.verify.report import Report as Report
from ._files.api import load as load
from ._files.api import save as save
from ._files.onnx import export_onnx as export_onnx
from ._layers.build import to_sequential as to_sequential
from ._layers.layered import Layered as Layered
from ._layers.modules import ReLU2 as ReLU2
from ._layers.modules import SparseLinear as SparseLinear
from ._models.expression import Expression as Expression
from ._models.fields import Fields as Fields
from ._models.model import Model as Model
from ._models.moved import Moved as Moved
from ._models.network import Network as Network
from ._models.network import NetworkProbe as NetworkProbe
from ._models.probe import Probe as Probe
from ._models.series import Series as Series
from ._models.tags import Tags as Tags
from ._mpi.shard import Shard as Shard
from ._surrogates.corrected import Corrected as Corrected
from ._surrogates.fit import fit as fit
from ._surrogates.surrogate import Surrogate as Surrogate

__version__: str
