"""Compare many methods in one command, with their runs interleaved so that the timing is fair.

`sweep.py` runs a grid of options and writes an answer file for each cell, for `eagle sweep`.
`benchmark.py` times one method against fixed trees and other engines, for `eagle bench`.
"""
