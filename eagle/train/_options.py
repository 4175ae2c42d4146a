"""The options of `eagle train`, and recipes that hold them."""

import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from eagle._errors import EagleError, require, some_of
from eagle._files import read_text, validate
from eagle._options import TargetOptions, check_range


@dataclass(frozen=True)
class Hyperparameters:
    """Everything that shapes the head. A run resumes only with the same values."""

    head: Literal["eagle1"] = "eagle1"
    """The kind of head. EAGLE-1 and EAGLE-2 share one."""
    intermediate_size: int | None = None
    """The width of the head's MLP; by default the target's."""
    draft_vocab_size: int | None = None
    """Draft only this many of the commonest tokens, which is faster; by default all."""
    max_length: int = 2048
    """Conversations are cut to this many tokens."""
    held_out: float = 0.05
    """The share of conversations kept for evaluation."""
    epochs: int = 4
    """Passes over the data."""
    max_steps: int | None = None
    """Train for exactly this many steps, in place of --epochs."""
    batch_size: int = 2
    """Conversations per forward."""
    gradient_accumulation_steps: int = 2
    """Forwards per step."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """muon learns more from a token; adamw costs less per step."""
    lr: float = 2e-3
    """The peak rate, for either optimizer. It warms up, then falls linearly."""
    weight_decay: float = 0.1
    """Decoupled decay of the matrices."""
    feature_weight: float = 1.0
    """The weight of smooth L1 on the next feature."""
    token_weight: float = 1.0
    """The weight of cross-entropy against the target's distribution."""
    prompt_weight: float = 0.0
    """The weight of tokens outside the answers, which helps when data is scarce."""
    loss_vocab_size: int | None = 8192
    """Take the cross-entropy over a sample of about this many tokens; None takes all."""
    unroll: int = 1
    """Draft levels trained: from the second on, the head reads its own guesses."""
    feature_noise: float = 0.1
    """Gaussian noise on input features, as a share of their spread."""
    save_dtype: Literal["float32", "float16", "bfloat16"] = "float16"
    """The saved weights' type. float16 lets a CPU use its fastest kernel."""
    seed: int = 0
    """Seeds the first weights, the order of the data and the noise."""

    def __post_init__(self) -> None:
        check_range(self, "intermediate_size draft_vocab_size epochs max_steps batch_size", 1)
        check_range(self, "gradient_accumulation_steps", 1)
        check_range(self, "max_length loss_vocab_size", 2)
        check_range(self, "unroll", 1, 8)
        check_range(self, "held_out", 0, 0.5)
        check_range(self, "weight_decay feature_weight token_weight prompt_weight feature_noise", 0)
        require(0 < self.lr <= 1, f"--lr must be above 0 and at most 1, not {self.lr}")
        require(
            self.feature_weight or self.token_weight,
            "--feature-weight and --token-weight are both 0, so nothing would be learnt",
        )


@dataclass(frozen=True)
class TrainOptions:
    """Train a head on the target's features. Run it again to resume."""

    data: Path | None = None
    """Conversations, as JSON or JSON Lines (required)."""
    output_dir: Path | None = None
    """Where the head goes (required). It then works as --ea-model-path."""
    recipe: Path | None = None
    """A TOML file of options; flags override it."""
    feature_dir: Path | None = None
    """Where features are kept, for any run to reuse; by default OUTPUT_DIR/training/features."""
    save_every: int = 200
    """Steps between checkpoints, each with a held-out evaluation."""
    target: TargetOptions = field(default_factory=TargetOptions)
    training: Hyperparameters = field(default_factory=Hyperparameters)

    def __post_init__(self) -> None:
        check_range(self, "save_every", 1)


def read_recipe(path: Path) -> TrainOptions:
    """A recipe's keys are the flags' names, with hyphens or underscores."""
    try:
        written = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EagleError(f"{path} is not valid TOML: {error}") from None
    values = {key.replace("-", "_"): value for key, value in written.items()}
    require(len(values) == len(written), f"{path} gives one option in two spellings")

    def claim(kind: type) -> dict[str, object]:
        names = {each.name for each in fields(kind)} - {"target", "training", "recipe"}
        return {name: values.pop(name) for name in names & values.keys()}

    nested = claim(TrainOptions) | {"target": claim(TargetOptions)}
    nested["training"] = claim(Hyperparameters)
    require(not values, f"{path} has unknown options: {some_of(values)}; see eagle train --help")
    return replace(validate(TypeAdapter(TrainOptions), nested, str(path)), recipe=path)
