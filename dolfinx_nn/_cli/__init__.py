"""The ``dolfinx-nn`` command."""
