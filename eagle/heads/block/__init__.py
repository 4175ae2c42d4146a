"""Block drafters, which draft all their levels in one forward pass: DFlash, DFlash 2 and DSpark."""
