"""Compiled cell search and evaluation, on NumPy arrays."""
