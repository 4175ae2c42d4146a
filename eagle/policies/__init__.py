"""Tree shapes. A policy knows nothing of models."""
