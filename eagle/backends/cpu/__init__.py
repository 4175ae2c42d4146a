"""The back end that runs a model as compiled programs on a CPU."""
