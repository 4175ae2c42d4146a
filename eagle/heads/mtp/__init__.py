"""Multi-token prediction (MTP) heads, which some targets ship in their own checkpoints."""
