"""A target whose layers a vLLM server runs, on as many GPUs and nodes as it needs.

The server writes the answers (answers.py) and returns the features along them (host.py). That is
all that a replay needs to work out the rounds of any head and tree. This process holds only the
head, and the target's embeddings, final norm and output layer (target.py).
"""
