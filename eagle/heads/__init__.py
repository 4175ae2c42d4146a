"""Trainable draft heads, and the classes that you need to write your own.

A head is a small network that guesses the target's next few tokens from the target's hidden
states, which are called its features. One class defines a kind of head for both training and
decoding. To write a head, derive from the first of these that fits:

- `StepHead` carries one state from level to level, and needs only a `forward`.
- `Eagle1Head` and `Eagle3Head` attend to the text. Override the part that you want to change.
- `Head` assumes nothing. You write both its training pass and its drafting.

The built-in kinds are in `eagle/`, `block/`, `mtp/`, `medusa.py` and `mlp.py`. `storage.py` loads
and saves a head of any kind, and `layouts/` translates the files of other projects.
"""

from eagle.heads.base import Head, HeadDrafter, Level
from eagle.heads.config import HeadConfig
from eagle.heads.eagle.eagle1 import Eagle1Config, Eagle1Head
from eagle.heads.eagle.eagle3 import Eagle3Config, Eagle3Head
from eagle.heads.feature_statistics import FeatureStatistics
from eagle.heads.step_head import StepHead
from eagle.nn.architecture import Architecture
from eagle.nn.layer import Attend
from eagle.nn.packing import Causal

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
