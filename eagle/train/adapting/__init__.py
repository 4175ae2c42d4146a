"""--adapt: a head that learns from its own traffic (docs/learning.md)."""
