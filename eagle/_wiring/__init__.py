"""The one place that turns options into an engine. It checks all it can before loading weights."""

from eagle._wiring._method import Method, sampler_and_stops
from eagle._wiring._models import Models

__all__ = ["Method", "Models", "sampler_and_stops"]
