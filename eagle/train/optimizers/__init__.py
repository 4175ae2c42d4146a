"""A back end applies the optimizer's steps and saves its state."""
