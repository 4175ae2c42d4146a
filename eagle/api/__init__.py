"""The Python API. `eagle` itself exports these names.

`load` returns a `Model`, which holds one loaded target. The methods of a `Model` take the commands'
options as keywords, and run the same code as the commands do.
"""

from eagle.api.answers import Answer as Answer
from eagle.api.answers import Answers as Answers
from eagle.api.model import Model as Model
from eagle.api.model import load as load
