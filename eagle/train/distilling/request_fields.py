"""Turn the sampling options of `eagle distill` into the fields of a server's request.

A server fills each field that a request leaves out. vLLM takes `top_k`, `min_p` and the penalties
from the model's generation config, and `eagle serve` takes every field from its own flags. So even
an option that the user left off must be sent, with a neutral value that turns it off.
"""

import json
from dataclasses import asdict
from typing import Any

from eagle.errors import require
from eagle.options import SamplingOptions, flag
from eagle.train.options import DistillOptions

Fields = dict[str, Any]

# With these values, each field is turned off.
NEUTRAL_FIELDS: Fields = {
    "top_k": -1,  # vLLM also takes 0, but SGLang does not.
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "logit_bias": {},
}
# These options are sent unchanged. This table gives the name that each has in a request.
_FIELD_OF_OPTION = {
    "sample_top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "min_new_tokens": "min_tokens",
    "stop": "stop",
    "stop_token_ids": "stop_token_ids",
    "bad_words": "bad_words",
}
# These options are not looked up in `_FIELD_OF_OPTION`. `chosen_fields` has separate code for the
# first five. The seed is derived anew for each turn, and --generation-config has no effect with a
# server.
_SPECIAL_OPTIONS = (
    "max_new_tokens",
    "temperature",
    "top_p",
    "logit_bias",
    "json_schema",
    "seed",
    "generation_config",
)


def chosen_fields(options: DistillOptions) -> Fields:
    """Return the fields for the sampling options in use. The server must accept all of them."""
    sampling = options.sampling
    defaults = asdict(SamplingOptions())
    fields: Fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}

    for name, value in asdict(sampling).items():
        if value != defaults[name] and name not in _SPECIAL_OPTIONS:
            require(name in _FIELD_OF_OPTION, f"{flag(name)} cannot be sent to a --server")
            fields[_FIELD_OF_OPTION[name]] = value

    if options.limit_is_given:
        fields["max_tokens"] = sampling.max_new_tokens
    if sampling.logit_bias:
        fields["logit_bias"] = dict(sampling.logit_bias)
    if sampling.json_schema:
        schema = {"name": "answer", "schema": json.loads(sampling.json_schema)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields
