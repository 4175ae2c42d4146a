"""--adapt: a head that learns from its own traffic (docs/how-to/learning.md)."""
