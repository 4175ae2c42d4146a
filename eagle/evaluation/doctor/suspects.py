"""The usual mistakes in running a head.

A `Patient` holds the head that is being examined, its target, and the settings of its prompts. A
suspect is a function that takes a `Patient`, and yields the changes that might undo one mistake. To
add a suspect, write such a function and list it in `SUSPECTS`.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from eagle.heads.eagle.eagle3 import default_taps
from eagle.heads.storage import StoredHead
from eagle.models.target import Target
from eagle.options import template_variables

# A change maps the names of options to new values. The value of "head_config" is a dict of only
# those keys of the head's config that change.
Change = dict[str, Any]
_USUAL_ROPE_THETAS = (1e4, 1e5, 5e5, 1e6)
# A window limits how many tokens of context the head reads. These bound the windows that are tried.
_MAX_WINDOWS_TRIED = 5
_MIN_WINDOW_TOKENS = 16


@dataclass(frozen=True)
class Patient:
    """A head whose drafts are rarely accepted, with its target and its prompts' settings."""

    head: StoredHead
    target: Target
    system_prompt: str | None
    chat_template_kwargs: str | None
    longest_text: int
    """The length in tokens of the longest text, counting both its prompt and its answer."""

    @property
    def training(self) -> dict[str, Any]:
        """What the head records about its training. It is empty unless this project trained it."""
        training = self.head.provenance.get("training")
        return training if isinstance(training, dict) else {}


def taps(patient: Patient) -> Iterator[Change]:
    """Try the current, the default and the recorded taps, each also one layer higher and lower.

    The taps are the target's layers whose hidden states the head reads. Engines have different
    default taps. Some also read a layer's output where others read its input, which shifts every
    tap by one.
    """
    shape = patient.target.shape
    current_taps = patient.head.config.taps_in(shape)
    if not current_taps:
        return
    trained_taps = tuple(patient.training.get("taps") or ())
    for candidate in (current_taps, default_taps(shape), trained_taps):
        if len(candidate) == len(current_taps):
            for shift in (0, -1, 1):
                yield {"taps": tuple(tap + shift for tap in candidate)}


def rope(patient: Patient) -> Iterator[Change]:
    """Try the target's RoPE, the usual values of theta, and no scaling.

    A trainer that does not find the keys that it expects in a config silently uses its defaults.
    """
    head_rope = patient.head.config.rope_parameters
    target_rope = patient.target.shape.rope.parameters
    if not head_rope:
        return

    for theta in (target_rope["rope_theta"], *_USUAL_ROPE_THETAS):
        if theta != head_rope["rope_theta"]:
            yield {"head_config": {"rope_theta": theta}}

    head_is_scaled = head_rope["rope_type"] != "default"
    target_is_scaled = target_rope["rope_type"] != "default"
    if head_is_scaled:
        yield {"head_config": {"rope_scaling": None}}
    if target_rope != head_rope and (head_is_scaled or target_is_scaled):
        scaling = {key: value for key, value in target_rope.items() if key != "rope_theta"}
        yield {"head_config": {"rope_theta": target_rope["rope_theta"], "rope_scaling": scaling}}


def norm(patient: Patient) -> Iterator[Change]:
    """Flip each config flag that changes where the head applies a norm.

    These flags add no tensor, so the head's weights cannot show which value it was trained with.
    """
    for key in ("norm_output", "norm_before_residual"):
        value = getattr(patient.head.config, key, None)
        if value is not None:
            yield {"head_config": {key: not value}}


def embedding_scale(patient: Patient) -> Iterator[Change]:
    """Try multiplying and dividing the embeddings by their usual scales.

    Gemma multiplies its embeddings by the square root of their width, and some trainers do not.
    """
    shape = patient.target.shape
    multipliers = {1.0}
    for scale in (shape.embedding_scale, shape.hidden_size**0.5):
        multipliers |= {scale, 1 / scale}
    multipliers.discard(patient.head.embedding_multiplier)
    for multiplier in sorted(multipliers):
        yield {"head_config": {"embedding_multiplier": round(multiplier, 6)}}


def draft_vocabulary(patient: Patient) -> Iterator[Change]:
    """Try the whole vocabulary, which is possible if the head uses the target's output layer."""
    if patient.head.vocabulary is not None and not patient.head.has_output_layers:
        yield {"head_config": {"draft_vocab_size": None}}


def context_window(patient: Patient) -> Iterator[Change]:
    """Try limiting the head's attention to a window, in case it was trained on shorter texts.

    The windows are powers of two, from about two thirds of the longest text downwards.
    """
    if not patient.head.config.rope_parameters:  # Such a head has no attention, as in Medusa.
        return
    max_window = 2 * patient.longest_text // 3
    if max_window < _MIN_WINDOW_TOKENS:
        return
    largest_window = 2 ** (max_window.bit_length() - 1)
    for halvings in range(_MAX_WINDOWS_TRIED):
        window = largest_window // 2**halvings
        if window >= _MIN_WINDOW_TOKENS:
            yield {"head_window": window}


def template(patient: Patient) -> Iterator[Change]:
    """Try other chat templates, unless the head records training with the template now in use."""
    key = "tokenizer_or_chat_template"
    hash_in_training = patient.training.get(key)
    if hash_in_training is None or hash_in_training != patient.target.identity.get(key):
        for name in ("own", "vicuna", "llama2", "plain"):
            yield {"chat_template": name}


def system_prompt(patient: Patient) -> Iterator[Change]:
    """Try without a system message, and with Llama 2's default one.

    Upstream EAGLE's heads for Llama were trained with Llama 2's message. So that message is tried
    only on a head that this project did not train.
    """
    if patient.system_prompt:
        yield {"system_prompt": ""}
    trained_by_this_project = bool(patient.training)
    if not trained_by_this_project and patient.system_prompt != "llama2":
        yield {"system_prompt": "llama2"}


def thinking(patient: Patient) -> Iterator[Change]:
    """Try the chat template with `enable_thinking` off and on."""
    for value in (False, True):
        variables = template_variables(patient.chat_template_kwargs) | {"enable_thinking": value}
        yield {"chat_template_kwargs": json.dumps(variables)}


# The doctor's report uses these keys as the `cause` of a finding.
SUSPECTS: dict[str, Callable[[Patient], Iterator[Change]]] = {
    "taps": taps,
    "rope": rope,
    "norm": norm,
    "embedding_scale": embedding_scale,
    "draft_vocabulary": draft_vocabulary,
    "context": context_window,
    "template": template,
    "system_prompt": system_prompt,
    "thinking": thinking,
}
