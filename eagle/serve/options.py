"""The options of `eagle serve`, and its limits."""

from dataclasses import dataclass, field
from pathlib import Path

from eagle.errors import require
from eagle.options import DraftOptions, SamplingOptions, TargetOptions, check_range

# These limits apply to each request.
MAX_BODY_BYTES = 2 * 1024**2  # The images of a request do not count towards this.
MAX_BODY_BYTES_WITH_IMAGES = 96 * 1024**2
MAX_BODY_SECONDS = 60  # A client must send its whole body within this time.
MAX_CHOICES = 16  # A request may ask for this many answers to each prompt.
MAX_ANSWERS = 1024  # A request may ask for this many answers to all its prompts together.
MAX_LOGPROBS = 20
MAX_BAD_WORDS = 256
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
# The request log copies the sampling options for each answer. This limits the copies' total size.
MAX_LOGGED_SAMPLING_BYTES = 32 * 1024**2

# These limits are on what the server keeps in memory. `MAX_PREFIXES` is the most finished
# texts that the key-value cache keeps for reuse, if it has room for them.
MAX_PREFIXES = 1024
# The earlier turns that exchanges.py remembers may have this many tokens in total.
MAX_EXCHANGE_TOKENS = 2**23
MAX_HELD_IMAGE_BYTES = 2 * 1024**3  # The unfinished requests may hold this much of images.
MAX_UNWRITTEN_BYTES = 64 * 1024**2  # On a full disk, this much of the log waits in memory.

KEY_VARIABLE = "EAGLE_API_KEY"


@dataclass(frozen=True)
class ServeOptions:
    """Serve OpenAI's completions and chat completions, metrics, and a page that shows each round.

    The sampling options are the defaults for requests that give none.

    Example:
      eagle serve --port 8000 --answer-file traffic.jsonl
    """

    host: str = "127.0.0.1"
    """The address to listen on. Only this machine can reach the default."""
    port: int = 8000
    """The port to listen on. 0 takes a free one."""
    api_key: str | None = None
    """The key that clients must send as a bearer token. The default is the environment variable
    `EAGLE_API_KEY`. Without either, no key is needed."""
    answer_file: Path | None = None
    """Append each request to this file with all its rounds, for `eagle stats`. Only your user can
    read the file."""
    model_id: str | None = None
    """The name of the model in replies and in the answer file. The default is the target's."""
    batch_size: int = 16
    """The most answers that are decoded together."""
    max_queue: int = 4096
    """The most answers that may wait for a place in the batch. A request beyond that gets status
    429."""
    max_prompt_tokens: int | None = None
    """The most tokens in a prompt. The default is what the context allows."""
    prefill_chunk: int = 256
    """The most prompt tokens that are prefilled between two rounds, so that a long prompt does not
    stall the running answers."""
    share_prefixes: bool = False
    """Let requests that have no `cache_salt` share the cache of any common prefix. They then also
    share the answers that `--drafter memory` drafts from. One client can then work out another's
    prompt and answer, so give this only if the clients trust each other."""
    trace_trees: bool = False
    """Also log each round's tree in the answer file."""
    target: TargetOptions = field(default_factory=TargetOptions)
    draft: DraftOptions = field(default_factory=DraftOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)

    def __post_init__(self) -> None:
        check_range(self, "port", low=0, high=65535)
        check_range(self, "batch_size max_prompt_tokens prefill_chunk", low=1)
        check_range(self, "max_queue", low=0)
        check_range(self.sampling, "max_new_tokens", low=1)
        require(self.api_key is None or self.api_key.strip(), "--api-key is empty")
