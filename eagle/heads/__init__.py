"""Trainable draft heads, one kind in each module, and the names for writing your own.

docs/reference/plugins.md shows how to add a head.
"""

from eagle.backends.cuda.flash import Causal
from eagle.heads.base import Head, HeadConfig, HeadDrafter, Level
from eagle.heads.eagle.eagle1 import Eagle1Config, Eagle1Head
from eagle.heads.eagle.eagle3 import Eagle3Config, Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.step_head import StepHead
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend

__all__ = [
    "Architecture",
    "Attend",
    "Causal",
    "Eagle1Config",
    "Eagle1Head",
    "Eagle3Config",
    "Eagle3Head",
    "FeatureStatistics",
    "Head",
    "HeadConfig",
    "HeadDrafter",
    "Level",
    "StepHead",
]
