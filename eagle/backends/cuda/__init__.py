"""The back end that runs a model on an NVIDIA GPU."""
