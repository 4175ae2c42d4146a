"""Rules that pick the accepted path of a verified tree."""
