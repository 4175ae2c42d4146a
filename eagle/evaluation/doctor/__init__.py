"""Find the mistake that keeps a head's acceptance low."""
