"""The elements that are not Lagrange's, with the cells that Basix defines them on."""

import basix
import basix.ufl
import numpy as np

SIMPLICES, BOXES = ("triangle", "tetrahedron"), ("quadrilateral", "hexahedron")
# For each name: its cells, and a degree at which its faces have several DOFs.
FAMILIES = {
    "N1curl": (SIMPLICES + BOXES, 2),
    "N2curl": (SIMPLICES + BOXES, 2),
    "RT": (SIMPLICES + BOXES, 2),
    "BDM": (SIMPLICES + BOXES, 2),
    "Regge": (SIMPLICES, 1),
    "HHJ": (SIMPLICES, 1),
    "CR": (SIMPLICES, 1),
    "serendipity": (("interval", *BOXES), 5),
    "vector serendipity": (BOXES, 3),
    "DPC": (BOXES, 2),
    "Bubble": (("interval", *SIMPLICES, *BOXES), 4),
    "MINI": (SIMPLICES, 1),
    "vector MINI": (SIMPLICES, 1),
    "broken RT": (("triangle", "hexahedron"), 2),
    "density": (("interval", "triangle", "quadrilateral"), 1),
    "mixed": (SIMPLICES + BOXES, 2),
}
CASES = [(name, cell) for name, (cells, _) in FAMILIES.items() for cell in cells]


def make(name, cell, degree=None, dtype=np.float64):
    """The UFL element of one of ``FAMILIES``, or of any family that Basix names."""
    degree = FAMILIES[name][1] if degree is None else degree
    tdim = basix.geometry(basix.CellType[cell]).shape[1]

    def element(family, degree, **options):
        return basix.ufl.element(family, cell, degree, dtype=dtype, **options)

    if name.endswith("MINI"):
        shape = (tdim,) if name == "vector MINI" else None
        parts = element("P", degree, shape=shape), element("Bubble", tdim + 1, shape=shape)
        return basix.ufl.enriched_element(list(parts))
    if name == "mixed":
        inner = basix.ufl.mixed_element([element("RT", degree), element("P", 3, shape=(2,))])
        return basix.ufl.mixed_element([element("DG", 1), element("N1curl", degree), inner])
    if name == "density":
        e = element("DG", degree).basix_element
        l2 = basix.MapType.L2Piola, basix.SobolevSpace.L2, True, degree, degree
        return basix.ufl.custom_element(e.cell_type, [], e.wcoeffs, e.x, e.M, 0, *l2, dtype=dtype)
    if name == "vector serendipity":
        return element("serendipity", degree, shape=(tdim,))
    if name == "broken RT":
        return element("RT", degree, discontinuous=True)
    return element(basix.ElementFamily.Hermite if name == "Hermite" else name, degree)
