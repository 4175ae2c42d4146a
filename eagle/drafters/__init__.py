"""Drafters, one in each file, and the names for writing your own (docs/reference/plugins.md)."""

from eagle.core.drafter import Committed, Drafter, Drafting, Guess
from eagle.drafters.loader import DraftContext

__all__ = ["Committed", "DraftContext", "Drafter", "Drafting", "Guess"]
