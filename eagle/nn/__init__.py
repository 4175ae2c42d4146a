"""Layers, caches and weight loading, shared by targets and heads."""
