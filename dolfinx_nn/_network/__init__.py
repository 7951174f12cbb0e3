"""The network that finds the cell of each point, and evaluates only that cell."""
