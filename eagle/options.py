"""The options that the commands and the Python API share.

Each field is a flag. Its help is the docstring below it or, if that needs several lines, the
comment above it. Nothing here imports torch, so `--help` and mistakes in options are quick.
"""

import copy
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from eagle.errors import EagleError, require
from eagle.registry import NamedObject, PartName, check_name
from eagle.utils.files import read_text
from eagle.utils.flags import Suppress, UseAppendAction, arg

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LEVELS = 64
MAX_NODES = 1024
MAX_WIDTH = 64
PAPER_CHAIN = 5  # The papers measure n-alpha on a chain of this many levels.
# A checkpoint's generation config may set these options. If it does not, they have these values.
FROM_THE_CHECKPOINT = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_p": 0.0,
}
MAX_SCHEMA_CHARACTERS = 2**20

DType = Literal["auto", "float32", "float64", "float16", "bfloat16"]
Precision = Literal["none", "int8", "int4"]
QuantizeDrafter = Literal["auto", "none", "int8", "int4"]
Backend = Literal["auto", "fast", "transformers"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(options: object, names: str, low: float, high: float = math.inf) -> None:
    """Check that each named field is either None, or finite and between `low` and `high`."""
    bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    for name in names.split():
        value = getattr(options, name)
        fits = value is None or (low <= value <= high and value != math.inf)
        require(fits, f"{flag(name)} must be {bounds}, not {value}")


def check_ids(tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        require(
            0 <= token < vocab_size, f"token id {token} is outside the vocabulary of {vocab_size}"
        )


def json_object(given: str | None, option: str) -> dict[str, Any]:
    try:
        values = json.loads(given or "{}")
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{flag(option)} is not valid JSON: {error}") from None
    require(isinstance(values, Mapping), f"{flag(option)} must be a JSON object")
    return dict(values)


def template_variables(given: str | None) -> dict[str, Any]:
    return json_object(given, "chat_template_kwargs")


def drafter_names(drafter: str) -> list[str]:
    """Split --drafter at each + that is not inside a drafter's arguments."""
    return [drafter] if isinstance(drafter, NamedObject) else re.split(r"\+(?![^(]*\))", drafter)


@dataclass(frozen=True)
class TargetOptions:
    """The target model, and where it runs."""

    base_model_path: Annotated[str, arg(aliases=["--basepath", "--model-path"])] = DEFAULT_TARGET
    """The target model, as a folder or a Hub id."""
    chat_template: Path | None = None
    """The chat template: own, which is the default, plain, vicuna, llama2 or a Jinja file."""
    device: str = "auto"
    """Run on cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    dtype: DType = "auto"
    """The type to compute in. auto is float32 on a CPU, and the checkpoint's type on a GPU."""
    backend: Backend = "auto"
    """fast is this project's own decoder, and transformers runs any model. auto prefers fast."""
    device_map: Literal["auto", "balanced", "sequential"] | None = None
    """Spread the model over the GPUs and the CPU. This implies --backend transformers."""
    kernels: Literal["auto", "plain"] = "auto"
    """plain turns off every fast path, and runs only torch's standard operations."""
    graphs: bool = True
    """On a GPU, replay each round from CUDA graphs."""
    attention: Literal["auto", "torch", "flash"] = "auto"
    """The attention on a GPU. auto is this project's Triton kernel, and flash is flash-attn."""
    compile: bool = False
    """Fuse each layer's elementwise operations with torch.compile. This slows the start."""
    # Quantize the target's weights as they load, on a CPU. The text changes, but speculation still
    # gives the text of plain decoding at the same precision.
    quantize: Precision = "none"
    task: Literal["transcribe", "translate"] | None = None
    """What a Whisper target does with speech. The default is to transcribe it."""
    language: str | None = None
    """The language of that speech, such as de or german. By default it is detected."""
    # The size of the cache's pool, in tokens. Requests wait while it is full, and none can outgrow
    # it. The default is a share of the device's memory, which a lone request may exceed.
    cache_tokens: int | None = None
    # The threads to compute with on a CPU. The default is one for each core that a container's
    # quota allows. Decoding then uses fewer while other processes keep cores busy.
    threads: int | None = None

    def __post_init__(self) -> None:
        check_range(self, "threads", 1, 1024)
        check_range(self, "cache_tokens", 2)
        if self.kernels == "plain":
            asked = self.compile or self.attention == "flash"
            require(not asked, "--kernels plain rules out --compile and --attention flash")
        if self.device_map:
            require(self.backend != "fast", "--device-map needs --backend transformers")
            require(self.device in ("auto", "cuda"), "give --device or --device-map, not both")

    @property
    def wanted_backend(self) -> Backend:
        return "transformers" if self.device_map else self.backend


@dataclass(frozen=True)
class DraftOptions:
    """What drafts, and the tree that it fills. A plug-in is named as my_module:MyName."""

    # head, eagle, dflash, dspark, medusa, mlp, mtp, assistant, model, lookup, memory or a plug-in.
    # Join several with +. none is plain decoding. auto uses the head or the draft model that
    # is given, or else the target's own MTP head, and adds lookup under --tree auto.
    drafter: PartName = "auto"
    ea_model_path: str | None = None
    """The trained head, as a folder or a Hub id. The default target has a bundled head."""
    drafter_path: str | None = None
    """A small draft model, as a folder or a Hub id. It may have another tokenizer."""
    head: PartName | None = None
    """The plug-in class of the head in --ea-model-path. A built-in head needs none."""
    taps: tuple[int, ...] = ()
    """The target's layers whose inputs an EAGLE-3 head reads. This overrides the head's config."""
    head_config: Annotated[str | None, arg(metavar="JSON")] = None
    """Replace keys of the head's config, as in {"rope_theta": 10000}. `eagle doctor` finds such."""
    # auto, dynamic, best, static, chain or a plug-in. The default is auto, which sizes each tree by
    # its measured cost. A size implies dynamic, and --tree-choices implies static.
    tree: PartName | None = None
    levels: int | None = None
    """The number of levels to draft."""
    nodes: int | None = None
    """The number of drafted nodes to verify, not counting the root."""
    width: int | None = None
    """How many nodes of each level are expanded, and how many children each of them gets."""
    min_probability: float | None = None
    """A dynamic tree drops the paths whose draft probability is under this."""
    min_to_expand: float | None = None
    """A dynamic tree gives no children to the paths whose draft probability is under this."""
    tree_choices: str | None = None
    """A static tree: mc_sim_7b_63, rank paths such as [[0],[1],[0,0]], or a JSON file of them."""
    # How many levels each round drafts: fixed, heuristic, threshold, adaptive or a plug-in. Without
    # --tree, a schedule drafts a chain of at most --levels, which is then 20 by default.
    schedule: PartName = "fixed"
    # The threshold schedule stops after a token whose draft probability is under this. The adaptive
    # schedule starts from this value.
    confidence_threshold: float = 0.4
    greedy_draft: bool = False
    """When sampling, always draft the likeliest tokens, as upstream EAGLE does."""
    total_token: int | None = None
    """Upstream's name for --nodes + 1. The value -1 means --tree auto."""
    depth: int | None = None
    """Upstream's name for --levels - 1."""
    top_k: int | None = None
    """Upstream's name for --width. The top-k of sampling is --sample-top-k."""
    # The precision of a head or a draft model, on a CPU. auto takes the fastest under --tree auto,
    # and changes nothing under a fixed tree, whose rounds must stay reproducible.
    quantize_drafter: QuantizeDrafter = "auto"
    # The most tokens that a head reads. Beyond that it starts again, from the first four and the
    # last eighth of this many. 0 is no limit. The default is the length that the head was trained
    # on under --tree auto, and no limit under a fixed tree.
    head_window: int | None = None
    adapt: Annotated[Path | None, arg(metavar="DIR")] = None
    """Let the head learn from the answers, and keep it in this folder for a restart."""
    adapt_tokens: int = 32768
    """The most tokens whose features are kept for --adapt."""
    memory_tokens: int = 65536
    """The most tokens of earlier answers that --drafter memory keeps."""
    memory_file: Path | None = None
    """An answer file with which --drafter memory starts."""

    def __post_init__(self) -> None:
        names = drafter_names(self.drafter)
        for name in names:
            check_name("drafter", name, *(("auto", "none") if len(names) == 1 else ()))
        require(len({*names}) == len(names), f"--drafter {self.drafter} names a drafter twice")
        json_object(self.head_config, "head_config")
        check_name("schedule", self.schedule, "fixed")
        if self.tree is not None:
            check_name("tree", self.tree)
        if self.head is not None:
            check_name("head", self.head)
        check_range(self, "confidence_threshold min_probability min_to_expand", 0, 1)
        require(
            self.head_window in (None, 0) or (self.head_window or 0) >= 16,
            "--head-window must be 0 or at least 16",
        )
        check_range(self, "adapt_tokens memory_tokens", 64)
        check_range(self, "levels", 1, MAX_LEVELS)
        check_range(self, "depth", 0, MAX_LEVELS - 1)
        check_range(self, "nodes", 1, MAX_NODES)
        check_range(self, "width top_k", 1, MAX_WIDTH)
        if self.total_token != -1:
            check_range(self, "total_token", 2, MAX_NODES + 1)


def _real(value: Any) -> float:
    if isinstance(value, str | bytes | bool):
        raise TypeError
    return float(value)


def _integer(value: Any) -> int:
    if _real(value) % 1:  # It is NaN for an infinite value.
        raise ValueError
    return int(value)


def _ids(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(map(_integer, value))


def _strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else [] if value is None else list(value)
    if not all(isinstance(each, str) for each in strings):
        raise TypeError
    return tuple(map(str, strings))


def _biases(value: Any) -> tuple[tuple[int, float], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value or ()
    return tuple((_integer(token), _real(bias)) for token, bias in pairs)


def _schema(value: Any) -> str:
    """Return a schema's text. The value is the schema, its text, or the path of its file."""
    if isinstance(value, Mapping):
        source, text = "--json-schema", json.dumps(value, allow_nan=False)
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        source, text = "--json-schema", value
    else:
        source, text = os.fspath(value), read_text(Path(value))
    limit = MAX_SCHEMA_CHARACTERS
    require(len(text) <= limit, f"{source} is over the limit of {limit:,} characters")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EagleError(f"{source} is not valid JSON: {error}") from None
    require(isinstance(schema, dict), f"{source} must hold a JSON schema, which is an object")
    return json.dumps(schema)


def _optional(convert: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: None if value is None else convert(value)


_SAMPLING_TYPES: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["max_new_tokens", "sample_top_k"], _integer),
    **dict.fromkeys(["temperature", "top_p", "presence_penalty", "frequency_penalty"], _real),
    **dict.fromkeys(["stop_token_ids", "suppress_token_ids"], _ids),
    **dict.fromkeys(["stop", "bad_words"], _strings),
    **dict.fromkeys(["repetition_penalty", "min_p"], _optional(_real)),
    **dict.fromkeys(
        ["seed", "context_length", "no_repeat_ngram_size", "min_new_tokens"], _optional(_integer)
    ),
    "logit_bias": _biases,
    "bad_words_ids": lambda words: tuple(map(_ids, words or ())),
    "json_schema": _optional(_schema),
}


@dataclass(frozen=True)
class SamplingParams:
    """How one request samples its tokens, and where its answer ends."""

    max_new_tokens: Annotated[int, arg(aliases=["--max-new-token"])] = 1024
    """The most tokens in an answer."""
    temperature: float = 0.0
    """The sampling temperature. 0 is greedy decoding."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens that together hold this much probability."""
    sample_top_k: int = 0
    """Sample only from this many of the likeliest tokens. 0 keeps them all."""
    seed: int | None = None
    """Requests with the same prompt and seed get the same text. Without one, each samples anew."""
    stop: UseAppendAction[tuple[str, ...]] = ()
    """A string that ends an answer."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end an answer, in addition to the model's own EOS tokens."""
    suppress_token_ids: tuple[int, ...] = ()
    """Tokens that are never emitted."""
    context_length: int | None = None
    """The most tokens in a prompt and its answer together. The default is the model's limit."""
    # Divide the logits of the tokens that the prompt or the answer has by this. 1 is off. This and
    # the next three take their defaults from the checkpoint.
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    """No run of this many tokens may occur twice. 0 is off."""
    min_new_tokens: int | None = None
    """Ban the tokens that end an answer until it has this many."""
    min_p: float | None = None
    """Sample only from tokens with at least this share of the likeliest token's probability."""
    presence_penalty: float = 0.0
    """Subtract this from the logit of each token that the answer has."""
    frequency_penalty: float = 0.0
    """Subtract this from a token's logit for each time that the answer has it."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    """Pairs of a token's id and a number to add to its logit."""
    bad_words: UseAppendAction[tuple[str, ...]] = ()
    """A word or a phrase whose usual tokens are never emitted."""
    bad_words_ids: Suppress[tuple[tuple[int, ...], ...]] = ()
    json_schema: Annotated[str | None, arg(metavar="FILE")] = None
    """Every answer is JSON that follows the schema in this file."""

    def __post_init__(self) -> None:
        # A Python caller may give numpy's numbers, a list, or one stop string.
        for name, convert in _SAMPLING_TYPES.items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, convert(value))
            except EagleError:
                raise
            except (TypeError, ValueError, OverflowError, RecursionError):
                raise EagleError(f"{flag(name)} cannot be {value!r:.80}") from None
        check_range(self, "temperature sample_top_k max_new_tokens", 0)
        check_range(self, "context_length", 2)
        check_range(self, "no_repeat_ngram_size min_new_tokens", 0)
        check_range(self, "min_p", 0, 1)
        check_range(self, "repetition_penalty", 0.001, 1000)
        check_range(self, "presence_penalty frequency_penalty", -1000, 1000)
        require(all(abs(bias) <= 1e6 for _, bias in self.logit_bias), "--logit-bias is too large")
        require(all(map(str.strip, self.bad_words)), "--bad-words cannot be empty")
        require(0 < self.top_p <= 1, f"--top-p must be above 0 and at most 1, not {self.top_p}")
        require(all(self.stop), "--stop cannot be an empty string")

    def with_seed(self, seed: int | None) -> Self:
        """Return a copy with another seed.

        `dataclasses.replace` would convert every value again, which is slow for a long
        `logit_bias` or a large schema.
        """
        reseeded = copy.copy(self)
        object.__setattr__(reseeded, "seed", seed)
        return reseeded


@dataclass(frozen=True)
class SamplingOptions(SamplingParams):
    """How tokens are sampled, where an answer ends, and which drafts are accepted."""

    seed: int = 0
    """Under --accept exact, one seed gives one text, whatever the tree and the batch are."""
    # The acceptance rule. exact gives plain decoding's tokens, rejection and block keep the
    # target's distribution, and typical is lossy when sampling. It may name a plug-in.
    accept: PartName = "exact"
    # The typical rule keeps a draft if its probability is over min(threshold, alpha *
    # exp(-entropy)). This is the threshold.
    posterior_threshold: float = 0.09
    posterior_alpha: float = 0.3
    """The alpha in the typical rule's formula, which --posterior-threshold describes."""
    # auto applies the logits processors of the checkpoint's generation config, as transformers
    # does. none leaves them out, as upstream EAGLE does.
    generation_config: Literal["auto", "none"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name("accept", self.accept)
        check_range(self, "posterior_alpha", 0)
        check_range(self, "posterior_threshold", 0, 1)


# A stored run needs a seed in order to resume. Answers that are not stored use this class instead.
@dataclass(frozen=True)
class InteractiveSampling(SamplingOptions):
    """How tokens are sampled, where an answer ends, and which drafts are accepted."""

    seed: int | None = None  # type: ignore[assignment]
    """Makes sampling reproducible. Without a seed, every answer is a new sample."""
