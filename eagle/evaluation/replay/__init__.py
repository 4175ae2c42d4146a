"""Find the rounds that another method would have had on a finished answer file."""
