"""Build reduced models."""
