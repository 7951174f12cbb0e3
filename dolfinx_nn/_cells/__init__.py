"""Reference cells, their polynomials, and the programs that evaluate them."""
