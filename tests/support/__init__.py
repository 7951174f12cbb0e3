"""Meshes and an independent oracle for the tests. Nothing here imports the product."""
