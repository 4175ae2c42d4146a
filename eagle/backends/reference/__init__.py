"""The reference back end, which runs the plain definitions in `eagle.nn` on any device.

`--kernels plain` chooses it. The other back ends derive from it, and replace what they do faster.
"""
