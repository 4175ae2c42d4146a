"""Training data, features, losses and the training loop."""
