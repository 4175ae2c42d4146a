"""The trees and requests that the contracts of drafters, rules and schedules share."""

from tests.support import make_request

CHAIN = {"tree": "chain", "levels": 6}
STATIC = {"tree_choices": "[[0],[1],[2],[0,0],[0,1],[1,0],[0,0,0],[0,0,1]]"}
DYNAMIC = {"levels": 4, "nodes": 9, "width": 3}
REQUESTS = [
    make_request([1, 2], 24, 5),
    make_request([3, 0, 0, 2, 1, 3, 3], 9, 6),
    make_request([2], 17, 7),
]
HEAT = 2.0  # This is the temperature of the sampled cases.
