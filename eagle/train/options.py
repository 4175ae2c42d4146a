"""The options of `eagle train` and `eagle distill`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from eagle.errors import require
from eagle.options import (
    MAX_LEVELS,
    SamplingOptions,
    TargetOptions,
    check_range,
    template_variables,
)
from eagle.registry import PartName, check_name
from eagle.utils.flags import Suppress, arg

FeatureType = Literal["float16", "bfloat16", "float32"]
DISTILL_SAMPLING = SamplingOptions(temperature=0.7, top_p=0.9, max_new_tokens=256)


@dataclass(frozen=True)
class HeadOptions:
    """The head's kind and shape. The rest of its config is derived from the target's."""

    # eagle1 (also for EAGLE-2), eagle3, dflash, dflash2, dspark, medusa, mlp, mtp, or
    # my_module:MyHead. An mtp head starts from the target's own, if it has one.
    head: PartName = "eagle1"
    init_from: Annotated[str | None, arg(aliases=["--ea-model-path"])] = None
    """Start from this head, or from bundled. It keeps its kind, shape and draft vocabulary."""
    draft_vocab_size: int | None = None
    """Draft only this many of the commonest tokens, which is faster. The default is all tokens."""
    intermediate_size: int | None = None
    """The width of the head's MLP, or of an MLP speculator's state. The default is the target's."""
    num_layers: int | None = None
    """The head's layers, or the residual blocks in a Medusa head's level. The default is 1."""
    copy_layers: tuple[int, ...] = ()
    """Start each of a new head's layers from one of the target's, in place of random weights."""
    block_size: int | None = None
    """The slots in the block of a dflash or dspark head, with the root's. The default is 8."""
    markov_rank: int | None = None
    """The width of a dspark head's Markov embeddings. The default is 256."""
    rope_scaling: bool = True
    """Use the target's RoPE scaling. Upstream EAGLE cannot load llama3 or yarn scaling."""
    fc_bias: bool = True
    """Give an EAGLE-1 head's fc layer a bias. vLLM cannot load a head that has one."""
    taps: tuple[int, ...] = ()
    """The layers whose inputs the head reads. EAGLE-3's default is 2, L // 2 and L - 3."""
    fc_norm: bool = False
    """Normalize each tap of an EAGLE-3 head, as EAGLE 3.1 does."""
    norm_output: bool = False
    """Feed an EAGLE-3 head's normalized output to its next level, as EAGLE 3.1 does."""

    def __post_init__(self) -> None:
        check_name("head", self.head)
        check_range(self, "intermediate_size draft_vocab_size num_layers markov_rank", 1)
        check_range(self, "block_size", 2, MAX_LEVELS)
        require(
            not (self.init_from and self.copy_layers), "give --init-from or --copy-layers, not both"
        )


@dataclass(frozen=True)
class Hyperparameters:
    """How the head is trained. A run can only be resumed with the same values."""

    epochs: int = 4
    """The number of passes over the data. A higher number extends a run, also a finished one."""
    max_steps: int | None = None
    """Train for exactly this many steps. This overrides --epochs."""
    batch_size: Annotated[int, arg(aliases=["--bs"])] = 2
    """The conversations in each forward pass, on each rank."""
    batch_tokens: int | None = None
    """Fill each forward pass with up to this many tokens. This overrides --batch-size."""
    gradient_accumulation_steps: int = 2
    """The forward passes in each optimizer step."""
    lr: float = 2e-3
    """The peak learning rate, for either optimizer."""
    loss: PartName = "cross_entropy"
    """The token loss: cross_entropy, total_variation, lk, or a plug-in as my_module:my_loss."""
    # The number of draft levels to train. From the second level on, the head reads its own guesses.
    # A medusa or mlp head gets this many levels, and a block head trains its whole block.
    unroll: int = 3
    anchors: int = 512
    """A block head is trained on drafts from at most this many random tokens of each sequence."""
    max_length: int = 2048
    """Conversations are cut to this many tokens. Only as a flag may it cut most of the answers."""
    held_out: float = 0.05
    """The share of the conversations that is kept for evaluation, up to 256 of them."""
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    """auto is muon, which needs less data. Under DeepSpeed, auto is adamw."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls over the run."""
    warmup_steps: int | None = None
    """The steps over which the learning rate rises. The default is a fiftieth of the run."""
    betas: tuple[float, float] = (0.9, 0.95)
    """AdamW's two decay rates."""
    weight_decay: float = 0.1
    """The decoupled weight decay of the hidden matrices."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    token_weight: float = 1.0
    """The weight of --loss."""
    tv_weight: float = 0.0
    """The weight of an added total variation loss, which is a sampled draft's rejection rate."""
    # The weight of a smooth L1 loss on the target's next hidden state. The default is 1 for
    # EAGLE-1, and 0 for the other heads.
    feature_weight: float | None = None
    prompt_weight: float = 0.0
    """The weight of the tokens outside the answers. A value above 0 helps when data is scarce."""
    loss_vocab_size: int = 8192
    """Compute the token losses over a sample of about this many tokens. 0 uses all tokens."""
    level_decay: float = 0.6
    """Each level's loss has this weight, relative to the level above it."""
    # decay applies --level-decay. d-pace weighs each level of a draft by the accepted length that
    # depends on it.
    level_weights: Literal["decay", "d-pace"] = "decay"
    d_pace_alpha: float = 0.5
    """D-PACE first moves each level's chance of being right towards 1 by this share."""
    # The weight of the loss of a dspark head's confidence. The default is 1. With 0, a new head has
    # no confidence.
    confidence_weight: float | None = None
    feature_noise: float = 0.1
    """Add Gaussian noise to the input features, scaled by this times their standard deviation."""
    input_scaling: bool = True
    """Scale the weights and the feature loss by the features' sizes. The papers do not."""
    train_lm_head: bool = False
    """Also train the head's own output layer, which starts as a copy of the target's."""
    bf16: bool = False
    """Compute in bfloat16 and keep float32 weights. This is faster on hardware with bfloat16."""
    save_dtype: Literal["float32", "float16", "bfloat16"] = "float16"
    """The type of the saved weights. With float16, a CPU can use its fastest kernel."""
    # The held-out prompts that each evaluation decodes to measure tau. The default is 64. With 0,
    # the last head is kept in place of the best one.
    eval_prompts: int | None = None
    eval_tokens: int = 64
    """The tokens to decode for each of those prompts."""
    # The text on which tau is measured. decoded is the start of a new answer to each prompt. stored
    # is each whole held-out conversation, and is the default if the target does not run here.
    eval_text: Literal["decoded", "stored"] | None = None
    seed: int = 0
    """The seed of the initial weights, the order of the data and the noise."""

    def __post_init__(self) -> None:
        check_name("loss", self.loss)
        check_range(self, "epochs max_steps batch_size gradient_accumulation_steps anchors", 1)
        check_range(self, "max_length eval_tokens batch_tokens", 2)
        check_range(self, "unroll", 1, MAX_LEVELS)
        check_range(self, "held_out", 0, 0.5)
        check_range(self, "level_decay d_pace_alpha", 0, 1)
        check_range(self, "confidence_weight", 0)
        check_range(self, "weight_decay max_grad_norm warmup_steps eval_prompts loss_vocab_size", 0)
        check_range(self, "token_weight tv_weight feature_weight prompt_weight feature_noise", 0)
        require(0 < self.lr <= 1, f"--lr must be above 0 and at most 1, not {self.lr}")
        require(all(0 <= beta < 1 for beta in self.betas), "--betas must be at least 0 and under 1")


@dataclass(frozen=True)
class DataOptions:
    """The training data, and where the target's features of it are kept."""

    # The conversations, as a JSON, JSON Lines, CSV or parquet file, a folder or a Hub id. It may
    # also be a folder of upstream's .ckpt feature files.
    data: Annotated[str | None, arg(aliases=["--trainpath", "--tmpdir"])] = None
    test_data: Annotated[str | None, arg(aliases=["--testpath"])] = None
    """Evaluate on these conversations. This overrides --held-out."""
    data_config: str | None = None
    """The configuration of a Hub data set."""
    data_split: str = "train"
    """The split of a Hub data set."""
    # cached runs the target once and stores its features on disk. online runs it at each step.
    # server reads them from the vLLM at --server.
    features: Literal["cached", "online", "server"] = "cached"
    # The cache of features, which runs can share. The default is OUTPUT_DIR/training/features. For
    # --features server it is vLLM's shared_storage_path, by default the folder of temporary files.
    feature_dir: Path | None = None
    feature_dtype: FeatureType = "float16"
    """The type in which features are stored."""


@dataclass(frozen=True)
class ServerOptions:
    """A server that runs the target."""

    server: Annotated[str | None, arg(metavar="URL")] = None
    """Any OpenAI-compatible server for `eagle distill`, or vLLM for --features server."""
    server_model: str | None = None
    """The model to ask for, if the server has several."""
    api_key: str | None = field(default=None, repr=False)
    """The server's key. Without it, the variable EAGLE_API_KEY goes to the server at
    EAGLE_BASE_URL, by default one on this machine, and OPENAI_API_KEY goes to the server at
    OPENAI_BASE_URL, by default OpenAI's."""
    server_timeout: float | None = None
    """The seconds to wait for one reply. The default is 120 for features, and 3600 for answers."""
    server_retries: int = 6
    """How often a request is tried again. The pauses double, from half a second to a minute, and
    are longer if the server asks for that."""

    def __post_init__(self) -> None:
        check_range(self, "server_retries", 0)
        check_range(self, "server_timeout", 0.001, 10**6)


@dataclass(frozen=True)
class TrainOptions:
    """Train a draft head on a target's features. Run the same command again to resume.

    Example:
      eagle train --data data.jsonl --output-dir head --head eagle3 --epochs 2
    """

    output_dir: Annotated[Path | None, arg(aliases=["--cpdir", "--savedir"])] = None
    """The folder for the trained head, which then works as --ea-model-path. Training needs it."""
    recipe: Path | None = None
    """A TOML file of options. Flags override it."""
    save_every: int = 200
    """The steps between checkpoints. Each checkpoint also evaluates the head."""
    recompute: bool = False
    """Compute the head's activations again in the backward pass. This saves much memory."""
    tensor_parallel: int = 1
    """Shard the target over groups of this many of DeepSpeed's ranks."""
    num_gpus_total: int | None = None
    """The number of ranks that `eagle check` plans for. A launcher starts those of a real run."""
    plan: bool = False
    """State the tokens, steps, disk and memory, and stop. No weights are downloaded or read."""
    wandb: bool = False
    """Also log to Weights & Biases, under your own login."""
    wandb_project: str | None = None
    """The Weights & Biases project. The default is $WANDB_PROJECT, or else eagle-tree."""
    deepspeed: bool = False
    """Train with DeepSpeed. Its defaults are ZeRO-2, and bfloat16 on GPUs."""
    deepspeed_config: Path | None = None
    """DeepSpeed's JSON config, which implies --deepspeed. It overrides a recipe, but not flags."""
    local_rank: int | None = None
    """DeepSpeed's launcher sets this."""
    length_is_given: Suppress[bool] = False
    """Whether --max-length was a flag or a keyword, and not a default or a recipe's value."""
    source: DataOptions = field(default_factory=DataOptions)
    shape: HeadOptions = field(default_factory=HeadOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    training: Hyperparameters = field(default_factory=Hyperparameters)
    client: ServerOptions = field(default_factory=ServerOptions)

    def __post_init__(self) -> None:
        check_range(self, "save_every tensor_parallel num_gpus_total", 1)

    def check(self) -> None:
        """A recipe alone need not pass this, because flags may complete it."""
        is_served = self.source.features == "server"
        require(
            is_served == bool(self.client.server) or self.plan,
            "--features server and --server go together",
        )
        require(
            self.tensor_parallel == 1 or not (is_served or self.target.device_map),
            "--tensor-parallel rules out --features server and --device-map",
        )
        require(
            self.runs_target or self.training.eval_text != "decoded",
            "--eval-text decoded needs the whole target on one rank; use --eval-text stored",
        )

    @property
    def runs_target(self) -> bool:
        """Whether each rank can run the target by itself."""
        return self.source.features != "server" and self.tensor_parallel == 1

    @property
    def uses_deepspeed(self) -> bool:
        return self.deepspeed or bool(self.deepspeed_config)


@dataclass(frozen=True)
class DistillOptions:
    """Let the target write training conversations. Run it again to resume, or to add more.

    Without --max-new-tokens, an answer of a target that thinks may have 32,768 tokens, and a server
    applies its own limit.

    Example:
      eagle distill --prompts chats.jsonl --count 500 -o data.jsonl
    """

    output: Annotated[Path, arg(aliases=["-o"])]
    """The JSON Lines file to write. It then works as --data for `eagle train`."""
    prompts: Annotated[str | None, arg(aliases=["--data"])] = None
    """Prompts or conversations for the target to answer. Without them, it writes its own."""
    count: int | None = None
    """The number of conversations. The default is all of --prompts, or else 1000."""
    batch_size: int = 64
    """The conversations that are decoded together. When one ends, the next takes its row."""
    num_gpus_total: int = 1
    """Share the work among this many processes. Each gets its own GPU, if there are GPUs."""
    chat_template_kwargs: Annotated[str | None, arg(metavar="JSON")] = None
    """Options for the chat template, such as {"enable_thinking": false}."""
    max_prompt_tokens: int = 96
    """The most tokens in a prompt that the target writes itself."""
    feature_dir: Path | None = None
    """Also store the target's features here, so that `eagle train --feature-dir` can reuse them."""
    taps: tuple[int, ...] = ()
    """The layers whose inputs are stored too. An EAGLE-3 head needs its taps among them."""
    feature_dtype: FeatureType = "float16"
    """The type in which features are stored."""
    data_config: str | None = None
    """The configuration of a Hub data set."""
    data_split: str = "train"
    """The split of a Hub data set."""
    target: TargetOptions = field(default_factory=TargetOptions)
    sampling: SamplingOptions = DISTILL_SAMPLING
    client: ServerOptions = field(default_factory=ServerOptions)
    limit_is_given: Suppress[bool] = False
    """Whether --max-new-tokens was a flag or a keyword, and not the default."""

    def __post_init__(self) -> None:
        check_range(self, "count batch_size max_prompt_tokens num_gpus_total", 1)
        template_variables(self.chat_template_kwargs)
        check_range(self.sampling, "max_new_tokens", 1)
        require(self.feature_dir or not self.taps, "--taps needs --feature-dir")
        if self.client.server:
            require(self.prompts, "--server needs --prompts")
            require(
                not self.feature_dir, "--server gives no features, so it rules out --feature-dir"
            )

    @property
    def variables_text(self) -> str | None:
        """--chat-template-kwargs in one spelling, as the output records it."""
        variables = template_variables(self.chat_template_kwargs)
        return json.dumps(variables, sort_keys=True) if variables else None
