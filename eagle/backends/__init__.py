"""The back ends, each of which runs a model on one kind of device."""
