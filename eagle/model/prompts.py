"""Turn a caller's padded batch of ids into prompts."""

from torch import Tensor

from eagle.errors import require


def unpadded(input_ids: Tensor, attention_mask: Tensor | None) -> list[list[int]]:
    """Return each row of `input_ids` [rows, length] as a list, without its masked tokens."""
    require(
        isinstance(input_ids, Tensor)
        and input_ids.dim() == 2
        and len(input_ids) > 0
        and not input_ids.is_floating_point(),
        "input_ids must be an integer tensor of shape [rows, length]",
    )
    if attention_mask is None:
        return list(input_ids.tolist())
    require(attention_mask.shape == input_ids.shape, "attention_mask must be shaped like input_ids")
    return [row[mask.bool()].tolist() for row, mask in zip(input_ids, attention_mask, strict=True)]
