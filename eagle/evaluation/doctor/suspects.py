"""The usual mistakes. Each suspect yields the changes that would undo its own mistake.

To add one, write a function of a `Patient`, and add it to `SUSPECTS`.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from eagle.heads.eagle.eagle3 import default_taps
from eagle.heads.storage import StoredHead
from eagle.models.target import Target
from eagle.options import template_variables

# A change maps options to their values. `head_config` holds only the keys that change.
Change = dict[str, Any]
_THETAS = (1e4, 1e5, 5e5, 1e6)
_WINDOWS = 5


@dataclass(frozen=True)
class Patient:
    head: StoredHead
    target: Target
    system_prompt: str | None
    chat_template_kwargs: str | None
    longest: int  # The tokens of the longest text.

    @property
    def training(self) -> dict[str, Any]:
        """It is empty unless this project trained the head."""
        training = self.head.provenance.get("training")
        return training if isinstance(training, dict) else {}


def taps(patient: Patient) -> Iterator[Change]:
    """Engines count a layer's input or its output, and have other defaults."""
    shape = patient.target.shape
    own = patient.head.config.taps_in(shape)
    usual = own, default_taps(shape), tuple(patient.training.get("taps") or ())
    for each in usual if own else ():
        if len(each) == len(own):
            yield from ({"taps": tuple(tap + shift for tap in each)} for shift in (0, -1, 1))


def rope(patient: Patient) -> Iterator[Change]:
    """A loader that misses its own keys silently uses defaults."""
    own, theirs = patient.head.config.rope_parameters, patient.target.shape.rope.parameters
    if own:
        scaling = {key: value for key, value in theirs.items() if key != "rope_theta"}
        others = [
            {"rope_theta": n} for n in (theirs["rope_theta"], *_THETAS) if n != own["rope_theta"]
        ]
        others += [{"rope_scaling": None}] * (own["rope_type"] != "default")
        if theirs != own and {own["rope_type"], theirs["rope_type"]} != {"default"}:
            others.append({"rope_theta": theirs["rope_theta"], "rope_scaling": scaling})
        yield from ({"head_config": each} for each in others)


def norm(patient: Patient) -> Iterator[Change]:
    """These switches bring no tensor, so only the config tells them."""
    for key in ("norm_output", "norm_before_residual"):
        if (value := getattr(patient.head.config, key, None)) is not None:
            yield {"head_config": {key: not value}}


def embedding_scale(patient: Patient) -> Iterator[Change]:
    """Gemma multiplies its embeddings by the root of its width, and some trainers do not."""
    shape = patient.target.shape
    scales = {shape.embedding_scale, shape.hidden_size**0.5} - {1}
    factors = {1.0, *scales, *(1 / each for each in scales)} - {patient.head.embedding_multiplier}
    yield from ({"head_config": {"embedding_multiplier": round(n, 6)}} for n in sorted(factors))


def draft_vocabulary(patient: Patient) -> Iterator[Change]:
    if patient.head.vocabulary is not None and not patient.head.has_output_layers:
        yield {"head_config": {"draft_vocab_size": None}}


def context(patient: Patient) -> Iterator[Change]:
    """Under a window, the head sees no distance that is longer than it was trained on."""
    if patient.head.config.rope_parameters:
        widest = (2 * patient.longest // 3).bit_length() - 1
        for power in range(widest, max(3, widest - _WINDOWS), -1):
            yield {"head_window": 2**power}


def template(patient: Patient) -> Iterator[Change]:
    key = "tokenizer_or_chat_template"
    if patient.training.get(key, "") != patient.target.identity.get(key):
        yield from ({"chat_template": name} for name in ("own", "vicuna", "llama2", "plain"))


def system_prompt(patient: Patient) -> Iterator[Change]:
    """Upstream's heads for Llama were trained with Llama 2's system message."""
    if patient.system_prompt:
        yield {"system_prompt": ""}
    if not patient.training and patient.system_prompt != "llama2":
        yield {"system_prompt": "llama2"}


def thinking(patient: Patient) -> Iterator[Change]:
    for value in (False, True):
        variables = template_variables(patient.chat_template_kwargs) | {"enable_thinking": value}
        yield {"chat_template_kwargs": json.dumps(variables)}


SUSPECTS: dict[str, Callable[[Patient], Iterator[Change]]] = {
    each.__name__: each
    for each in (
        taps,
        rope,
        norm,
        embedding_scale,
        draft_vocabulary,
        context,
        template,
        system_prompt,
        thinking,
    )
}
