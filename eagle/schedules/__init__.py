"""How far to draft: one small file for each schedule. They run on the host."""
