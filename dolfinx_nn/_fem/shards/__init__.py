"""Networks of which each rank holds one part."""
