"""Clients of the servers that run a target elsewhere."""
