"""TEMPORARY: the old name."""

from eagle.models.tuned_decoder import TunedDecoder as TunedDecoder
