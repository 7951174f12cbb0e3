"""Models of which each MPI rank holds one part."""
