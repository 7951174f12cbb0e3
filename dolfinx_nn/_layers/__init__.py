"""The literal ReLU / ReLU² network of a Lagrange space: its construction and its modules."""
