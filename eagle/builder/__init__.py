"""The one place that turns options into an engine.

`resolve` first decides every default, such as which tree a lone `--nodes` implies. `drafters` and
`trees` then build the parts that the resolved options name. `Method` joins those parts with an
acceptance rule, checks that they suit each other, and makes engines and requests.
"""
