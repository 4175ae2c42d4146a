"""The options of `eagle train` and `eagle distill`.

The docstring below each field is that option's help. This module must not import torch, so that
`--help` answers at once.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Suppress, arg

from eagle.errors import require
from eagle.options import (
    MAX_LEVELS,
    SamplingOptions,
    ServerOptions,
    TargetOptions,
    check_range,
    template_variables,
)
from eagle.registry import PartName, check_name

FeatureType = Literal["float16", "bfloat16", "float32"]
DISTILL_SAMPLING = SamplingOptions(temperature=0.7, top_p=0.9, max_new_tokens=256)


@dataclass(frozen=True)
class HeadOptions:
    """The head's kind and shape. The rest of its config is derived from the target's."""

    head: PartName = "eagle1"
    """The kind of head: `eagle1` (which EAGLE-2 also uses), `eagle3`, `peagle`, `dflash`,
    `dflash2`, `dspark`, `domino`, `medusa`, `mlp`, `mtp`, or a plug-in as my_module:MyHead. An
    `mtp` head starts from the target's own MTP head, if the target has one."""
    init_from: Annotated[str | None, arg(aliases=["--ea-model-path"])] = None
    """A trained head to start from, as a folder or a Hub id. `bundled` names the small head that
    comes with this project. Training keeps the head's kind, shape and draft vocabulary."""
    draft_vocab_size: int | None = None
    """Draft only this many of the commonest tokens in the data, which makes drafting faster. By
    default the head can draft every token."""
    intermediate_size: int | None = None
    """The width of the head's MLP, or of an MLP speculator's state. By default it follows the
    target's."""
    num_layers: int | None = None
    """The number of the head's layers. For a Medusa head, it is the number of residual blocks in
    each level. The default is 1."""
    copy_layers: tuple[int, ...] = ()
    """Start a new head's layers from these layers of the target, in place of random weights. Give
    one layer number for each of the head's layers."""
    block_size: int | None = None
    """The number of tokens in the block of a dflash, dspark or domino head, counting the last
    accepted token that opens the block. The default is 8."""
    markov_rank: int | None = None
    """The width of the embeddings from which a dspark head computes its Markov bias, a term of the
    logits that depends on the preceding token. The default is 256."""
    gru_hidden_dim: int | None = None
    """The width of the GRU with which a domino head reads the drafted tokens. The default is 1,024,
    or the target's hidden size if that is smaller."""
    emb_dim: int | None = None
    """The width of the layer from which a domino head computes its correction of the logits. The
    default is 256."""
    rope_scaling: bool = True
    """Give the head the target's RoPE scaling. Upstream EAGLE cannot load a head with llama3 or
    yarn scaling."""
    fc_bias: bool = True
    """Give an EAGLE-1 head's fc layer a bias. vLLM cannot load a head that has one."""
    taps: tuple[int, ...] = ()
    """The target's layers whose input hidden states the head reads. For a target with L layers,
    EAGLE-3's default is 2, L // 2 and L - 3."""
    fc_norm: bool = False
    """Normalize the hidden state from each of --taps before an EAGLE-3 head fuses those states, as
    EAGLE 3.1 does."""
    norm_output: bool = False
    """Feed an EAGLE-3 head's normalized output to its next level, as EAGLE 3.1 does."""

    def __post_init__(self) -> None:
        check_name("head", self.head)
        check_range(self, "intermediate_size draft_vocab_size num_layers markov_rank", low=1)
        check_range(self, "gru_hidden_dim emb_dim", low=1)
        check_range(self, "block_size", low=2, high=MAX_LEVELS)
        require(
            not (self.init_from and self.copy_layers), "give --init-from or --copy-layers, not both"
        )


@dataclass(frozen=True)
class Hyperparameters:
    """How the head is trained. A run can only be resumed with the same values."""

    epochs: int = 4
    """The number of passes over the data. Running again with a higher number extends a run, even if
    the run has finished."""
    max_steps: int | None = None
    """Train for exactly this many steps. This overrides --epochs."""
    batch_size: Annotated[int, arg(aliases=["--bs"])] = 2
    """The number of conversations in each forward pass, on each rank."""
    batch_tokens: int | None = None
    """Fill each forward pass with conversations, up to this many tokens. This overrides
    --batch-size."""
    gradient_accumulation_steps: int = 2
    """The number of forward passes that each rank runs for one optimizer step."""
    lr: float = 2e-3
    """The peak learning rate. Muon and AdamW use the same one."""
    loss: PartName = "cross_entropy"
    """The loss between the head's and the target's distributions: `cross_entropy`,
    `total_variation`, `lk`, `chained-tv`, or a plug-in as my_module:my_loss. `lk`
    shifts from KL divergence to total variation as the drafts improve. `chained-tv` is the share of
    a whole chain of drafts that is expected to be rejected, so --level-decay does not weigh it."""
    on_policy: bool = False
    """Train on the head's own drafts, from the positions where the rounds of decoding would begin.
    The target scores the rejected drafts, so it runs at every step."""
    unroll: int = 3
    """The number of draft levels to train. From the second level on, the head reads its own
    guesses. A new peagle, medusa or mlp head gets this many levels. A block head (dflash, dflash2,
    dspark or domino) always trains all the levels of its block."""
    anchors: int = 512
    """The maximum number of positions in one training sequence from which a peagle head or a block
    head drafts. The positions are chosen at random. This also limits the rounds of --on-policy."""
    max_length: int = 2048
    """Cut conversations to this many tokens. If that would remove more than half of the answers'
    tokens, the run stops with an error. Giving --max-length explicitly, as a flag, turns that check
    off."""
    head_images: Literal["keep", "skip"] | None = None
    """Whether the head reads the positions of a prompt's images. `keep` is what vLLM does, and
    `skip` gives the head only the text around them. The default is `keep`, or what the head that
    training starts from was trained with."""
    held_out: float = 0.05
    """The share of the conversations that is held out for evaluation. At most 256 conversations are
    held out."""
    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    """The optimizer of the head's matrices. `auto` chooses `adamw` under DeepSpeed. Otherwise it
    chooses `muon`, which needs less data."""
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after its warm-up."""
    warmup_steps: int | None = None
    """The number of steps over which the learning rate rises. The default is 2% of the run."""
    betas: tuple[float, float] = (0.9, 0.95)
    """The decay rates of AdamW's first and second moments."""
    weight_decay: float = 0.1
    """The decoupled weight decay of the hidden matrices. Norms, biases, embeddings and output
    layers get none."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    token_weight: float = 1.0
    """The weight of the loss that --loss names."""
    tv_weight: float = 0.0
    """The weight of an added total variation loss. Total variation is the probability that a
    sampled draft is rejected."""
    feature_weight: float | None = None
    """The weight of a smooth L1 loss on the target's next hidden state. The default is 1 for
    EAGLE-1, and 0 for the other heads."""
    prompt_weight: float = 0.0
    """The weight of a token outside the answers, where an answer's token has the weight 1. A value
    above 0 helps when data is scarce."""
    loss_vocab_size: int = 8192
    """Compute each step's softmax over a sample of about this many tokens of the vocabulary, which
    is faster. 0 uses the whole draft vocabulary."""
    level_decay: float = 0.6
    """The weight of each draft level's loss, relative to the level before it."""
    level_weights: Literal["decay", "d-pace"] = "decay"
    """How the draft levels are weighted. `decay` applies --level-decay. `d-pace` weighs each
    drafted token by the expected number of accepted tokens that are lost if it is rejected."""
    d_pace_alpha: float = 0.5
    """The smoothing of --level-weights d-pace. Each level's probability q of being right is
    replaced by alpha + (1 - alpha) q."""
    confidence_weight: float | None = None
    """The weight of the loss that trains a dspark head's confidence. The default is 1. With 0, a
    new head gets no confidence layer."""
    base_loss_span: float | None = None
    """A domino head's loss starts on its uncorrected logits, and moves to the corrected ones over
    this share of the run. With 0, only the corrected logits are trained. The default is 0.5, or 0
    with --init-from."""
    feature_noise: float = 0.1
    """Add Gaussian noise to the head's input features. In each channel, the noise's standard
    deviation is this value times the channel's standard deviation."""
    input_scaling: bool = True
    """Scale the head's weights and its feature loss by the measured magnitudes of the features. The
    papers train without this."""
    train_lm_head: bool = False
    """Also train the head's own output layer, which starts as a copy of the target's."""
    bf16: bool = False
    """Compute in bfloat16, and keep the weights in float32. This is faster on hardware that
    supports bfloat16."""
    save_dtype: Literal["float32", "float16", "bfloat16"] = "float16"
    """The type of the saved weights. With float16, a CPU can use its fastest kernel."""
    eval_prompts: int | None = None
    """The number of held-out prompts on which each evaluation measures tau, the mean number of
    tokens per round. The default is 64. With 0, tau is not measured, so the run delivers its last
    head and not its best one."""
    eval_tokens: int = 64
    """The number of tokens that an evaluation decodes for each held-out prompt."""
    eval_text: Literal["decoded", "stored"] | None = None
    """The text on which tau is measured. `decoded` uses the start of a new answer to each
    held-out prompt. `stored` uses each whole held-out conversation. The default is `decoded`,
    unless the target runs on a server or is sharded."""
    seed: int = 0
    """The seed of the initial weights, the order of the data and the noise."""

    def __post_init__(self) -> None:
        check_name("loss", self.loss)
        check_range(self, "epochs max_steps batch_size gradient_accumulation_steps anchors", low=1)
        check_range(self, "max_length eval_tokens batch_tokens", low=2)
        check_range(self, "unroll", low=1, high=MAX_LEVELS)
        check_range(self, "held_out", low=0, high=0.5)
        check_range(self, "level_decay d_pace_alpha base_loss_span", low=0, high=1)
        check_range(self, "confidence_weight", low=0)
        check_range(self, "weight_decay max_grad_norm warmup_steps eval_prompts", low=0)
        check_range(self, "loss_vocab_size", low=0)
        check_range(self, "token_weight tv_weight feature_weight prompt_weight", low=0)
        check_range(self, "feature_noise", low=0)
        require(0 < self.lr <= 1, f"--lr must be above 0 and at most 1, not {self.lr}")
        require(
            not (self.on_policy and self.level_weights == "d-pace"),
            "--level-weights d-pace follows the text's tokens, so it rules out --on-policy",
        )
        require(all(0 <= beta < 1 for beta in self.betas), "--betas must be at least 0 and under 1")


@dataclass(frozen=True)
class DataOptions:
    """The training data, and where the target's features of it are kept."""

    data: Annotated[str | None, arg(aliases=["--trainpath", "--tmpdir"])] = None
    """The conversations to train on: a JSON, JSON Lines, CSV or parquet file, a folder of such
    files, or a Hub data set. A folder of upstream EAGLE's .ckpt feature files works too."""
    test_data: Annotated[str | None, arg(aliases=["--testpath"])] = None
    """Evaluate on these conversations, in place of a held-out share of --data."""
    data_config: str | None = None
    """The configuration to read, if --data is a Hub data set."""
    data_split: str = "train"
    """The split to read, if --data is a Hub data set."""
    features: Literal["cached", "online", "server"] = "cached"
    """Where the target's hidden states come from. `cached` runs the target once and stores them on
    disk. `online` runs the target at every step. `server` reads them from the vLLM server at
    --server."""
    feature_dir: Path | None = None
    """The folder of cached features, which several runs can share. The default is
    OUTPUT_DIR/training/features. With --features server, give vLLM's shared_storage_path here. In
    that case the default is the system's temporary folder."""
    feature_dtype: FeatureType = "float16"
    """The type in which cached features are stored."""


@dataclass(frozen=True)
class TrainOptions:
    """Train a draft head on a target's features. Run the same command again to resume.

    Example:
      eagle train --data data.jsonl --output-dir head --head eagle3 --epochs 2
    """

    output_dir: Annotated[Path | None, arg(aliases=["--cpdir", "--savedir"])] = None
    """The folder for the trained head, which you can then give as --ea-model-path. Training
    requires it."""
    recipe: Path | None = None
    """A TOML file of options, under the names of the flags. A flag overrides the file."""
    save_every: int = 200
    """The number of steps between checkpoints. The head is also evaluated at each checkpoint."""
    recompute: bool = False
    """Compute the head's activations again in the backward pass, in place of keeping them. This
    saves much memory."""
    tensor_parallel: int = 1
    """Shard the target over groups of this many DeepSpeed ranks. Use this for a target that does
    not fit on one GPU."""
    num_gpus_total: int | None = None
    """The number of ranks that `eagle check` plans for. Training does not start the ranks, which is
    a launcher's job. It only checks that this many are running."""
    plan: bool = False
    """Make `eagle check` state the run's tokens, steps, disk and memory, and then stop. No weights
    are downloaded or read."""
    wandb: bool = False
    """Also log the metrics to Weights & Biases, under your own login."""
    wandb_project: str | None = None
    """The Weights & Biases project. The default is $WANDB_PROJECT, or else eagle-tree."""
    deepspeed: bool = False
    """Train with DeepSpeed. By default it uses ZeRO-2, and bfloat16 on GPUs."""
    deepspeed_config: Path | None = None
    """A JSON config for DeepSpeed, which implies --deepspeed. Its values override a recipe, and
    flags override its values."""
    local_rank: int | None = None
    """The rank of this process on its node. DeepSpeed's launcher sets it."""
    length_is_given: Suppress[bool] = False
    """Whether the user gave --max-length directly, as a flag or a Python keyword. A recipe's value
    does not count."""
    source: DataOptions = field(default_factory=DataOptions)
    shape: HeadOptions = field(default_factory=HeadOptions)
    target: TargetOptions = field(default_factory=TargetOptions)
    training: Hyperparameters = field(default_factory=Hyperparameters)
    client: ServerOptions = field(default_factory=ServerOptions)

    def __post_init__(self) -> None:
        check_range(self, "save_every tensor_parallel num_gpus_total", low=1)

    def check(self) -> None:
        """Refuse options that contradict each other.

        This is not part of `__post_init__`, because a recipe may be incomplete until the flags
        have been applied to it.
        """
        is_served = self.source.features == "server"
        # --plan only estimates the size of a run, so it needs no server's address.
        require(
            is_served == bool(self.client.server) or self.plan,
            "--features server and --server go together; give both or neither",
        )
        require(
            self.tensor_parallel == 1 or not (is_served or self.target.device_map),
            "--tensor-parallel rules out --features server and --device-map",
        )
        each_rank_runs_whole_target = self.runs_target
        require(
            each_rank_runs_whole_target or self.training.eval_text != "decoded",
            "--eval-text decoded needs the whole target on one rank; use --eval-text stored",
        )
        require(
            each_rank_runs_whole_target or not self.training.on_policy,
            "--on-policy needs the whole target on each rank, so it rules out --features server "
            "and --tensor-parallel",
        )

    @property
    def runs_target(self) -> bool:
        """Whether each rank runs the whole target itself, without a server or sharding."""
        return self.source.features != "server" and self.tensor_parallel == 1

    @property
    def uses_deepspeed(self) -> bool:
        return self.deepspeed or bool(self.deepspeed_config)


@dataclass(frozen=True)
class DistillOptions:
    """Let the target write training conversations. Run it again to resume, or to add more.

    The default of --max-new-tokens has two exceptions. A target that thinks before it answers may
    write 32,768 tokens, and a server applies its own limit.

    Example:
      eagle distill --prompts chats.jsonl --count 500 -o data.jsonl
    """

    output: Annotated[Path, arg(aliases=["-o"])]
    """The JSON Lines file to write, which you can then give to `eagle train` as --data."""
    prompts: Annotated[str | None, arg(aliases=["--data"])] = None
    """The prompts or conversations that the target answers. Without them, the target writes its own
    prompts."""
    count: int | None = None
    """The number of conversations to write. The default is all of --prompts, or 1000 without
    them."""
    batch_size: int = 64
    """The number of conversations that are decoded together. When one ends, the next takes its
    place."""
    num_gpus_total: int = 1
    """Share the work among this many processes. Each gets its own GPU, if there are GPUs."""
    chat_template_kwargs: Annotated[str | None, arg(metavar="JSON")] = None
    """Variables for the chat template, as a JSON object such as {"enable_thinking": false}."""
    max_prompt_tokens: int = 96
    """The most tokens that a prompt may have, if the target writes the prompts itself."""
    feature_dir: Path | None = None
    """Also store the target's features here, so that `eagle train --feature-dir` can reuse them."""
    taps: tuple[int, ...] = ()
    """The target's layers whose input hidden states are stored in --feature-dir, besides the last
    hidden state. They must include the taps of the head that you will train."""
    feature_dtype: FeatureType = "float16"
    """The type in which the features in --feature-dir are stored."""
    data_config: str | None = None
    """The configuration to read, if --prompts is a Hub data set."""
    data_split: str = "train"
    """The split to read, if --prompts is a Hub data set."""
    target: TargetOptions = field(default_factory=TargetOptions)
    sampling: SamplingOptions = DISTILL_SAMPLING
    client: ServerOptions = field(default_factory=ServerOptions)
    limit_is_given: Suppress[bool] = False
    """Whether the user gave --max-new-tokens, as a flag or a Python keyword."""

    def __post_init__(self) -> None:
        check_range(self, "count batch_size max_prompt_tokens num_gpus_total", low=1)
        template_variables(self.chat_template_kwargs)  # Parsing refuses malformed JSON early.
        check_range(self.sampling, "max_new_tokens", low=1)
        require(self.feature_dir or not self.taps, "--taps needs --feature-dir")
        if self.client.server:
            require(self.prompts, "--server needs --prompts")
            require(
                not self.feature_dir, "--server gives no features, so it rules out --feature-dir"
            )

    @property
    def variables_text(self) -> str | None:
        """--chat-template-kwargs as JSON with sorted keys, which is how the output records it."""
        variables = template_variables(self.chat_template_kwargs)
        return json.dumps(variables, sort_keys=True) if variables else None
