"""The one decoding loop."""
