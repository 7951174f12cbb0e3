"""The DOLFINx side: the only package that imports dolfinx, basix, ufl, mpi4py or petsc4py."""
