"""State how much memory a process needs to replay the rounds of a hosted target."""

from eagle.builder.method import Method
from eagle.drafters.head import HeadLoader
from eagle.evaluation.replay.recording import max_batch_tokens

# These two sizes are measured. A batch's features are copied as they are joined, padded and handed
# on, and the head's pass over them takes about this many hidden states for each token.
_FEATURE_COPIES = 5
_STATES_IN_A_PASS = 20


def plan_memory(method: Method) -> str:
    """Return a sentence with the size of each large part. It needs only the models' shapes."""
    target = method.models.target
    placement = method.models.placement
    number_bytes = placement.dtype.itemsize
    # The embeddings and the CPU's packed layers keep the type in which they were stored.
    stored_bytes = target.stored_dtype.itemsize
    matrix_bytes = stored_bytes if placement.wants_to_fuse else number_bytes
    heads = [loader.head for loader in method.loaders if isinstance(loader, HeadLoader)]
    num_taps = len({tap for head in heads for tap in head.config.taps_in(target.shape)})

    table_size = target.vocab_size * target.hidden_size
    head_size = sum(head.num_weights for head in heads)
    states_per_token = _FEATURE_COPIES * (num_taps + 1) + _STATES_IN_A_PASS
    batch_size = max_batch_tokens(method.models) * states_per_token * target.hidden_size
    bytes_by_part = {
        "the runtime": placement.hardware.runtime_bytes,
        "the target's embeddings and output layer": table_size * (stored_bytes + matrix_bytes),
        "the head": head_size * matrix_bytes,
        "a full batch of texts": batch_size * number_bytes,
    }
    total = sum(bytes_by_part.values())
    parts = ", ".join(f"{size / 1e9:.2f} for {part}" for part, size in bytes_by_part.items())
    return f"this process needs about {total / 1e9:.2f} GB: {parts}"
