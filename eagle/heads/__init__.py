"""Trainable draft heads, one kind in each module, and the names for writing your own.

docs/plugins.md shows how to add a head.
"""

from eagle.heads.base import Head, HeadConfig, HeadDrafter, Level
from eagle.heads.eagle.eagle1 import Eagle1Head
from eagle.heads.eagle.eagle3 import Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.step_head import StepHead

__all__ = [
    "Eagle1Head",
    "Eagle3Head",
    "FeatureStatistics",
    "Head",
    "HeadConfig",
    "HeadDrafter",
    "Level",
    "StepHead",
]
