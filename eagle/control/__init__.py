"""`--tree auto`: size each tree by what it costs and what it is likely to yield."""
