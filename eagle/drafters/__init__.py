"""Drafters, a file each; and the names for writing one of your own (docs/methods.md)."""

from eagle.core._drafter import Committed, Drafter, Drafting, Guess
from eagle.drafters._plugin import DraftContext

__all__ = ["Committed", "DraftContext", "Drafter", "Drafting", "Guess"]
