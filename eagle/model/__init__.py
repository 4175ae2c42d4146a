"""`EaModel`, the Python entry point."""
