"""Find the best static tree for a drafter, from a finished answer file."""
