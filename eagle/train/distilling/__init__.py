"""Have the target write training conversations, here or on a server."""
