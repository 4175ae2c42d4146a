"""The options that the commands and the Python API share.

Options are frozen dataclasses in groups: the target model, any server that runs it, the drafter
with its tree, and the sampling. Each field is a flag of the commands and a keyword of the Python
API, and the docstring below the field is its help. A class checks its values when it is
constructed.

Nothing here imports torch, so `--help` and errors about options appear quickly.
"""

from eagle.options.checks import check_ids as check_ids
from eagle.options.checks import check_range as check_range
from eagle.options.checks import flag as flag
from eagle.options.checks import json_object as json_object
from eagle.options.checks import template_variables as template_variables
from eagle.options.draft import MAX_LEVELS as MAX_LEVELS
from eagle.options.draft import MAX_NODES as MAX_NODES
from eagle.options.draft import MAX_WIDTH as MAX_WIDTH
from eagle.options.draft import PAPER_CHAIN_LEVELS as PAPER_CHAIN_LEVELS
from eagle.options.draft import DraftOptions as DraftOptions
from eagle.options.draft import QuantizeDrafter as QuantizeDrafter
from eagle.options.draft import drafter_names as drafter_names
from eagle.options.sampling import FROM_THE_CHECKPOINT as FROM_THE_CHECKPOINT
from eagle.options.sampling import InteractiveSamplingOptions as InteractiveSamplingOptions
from eagle.options.sampling import SamplingOptions as SamplingOptions
from eagle.options.sampling import SamplingParams as SamplingParams
from eagle.options.server import HostOptions as HostOptions
from eagle.options.server import ServerOptions as ServerOptions
from eagle.options.target import DEFAULT_TARGET as DEFAULT_TARGET
from eagle.options.target import Backend as Backend
from eagle.options.target import CacheDType as CacheDType
from eagle.options.target import DType as DType
from eagle.options.target import Precision as Precision
from eagle.options.target import TargetOptions as TargetOptions
