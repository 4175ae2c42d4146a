"""Take training steps with the speculators package, for `training.py`. See `workers.py`.

A step is that of speculators' own trainer: a forward pass under autocast, a backward pass, clipping
and AdamW. The loop is written out here because that trainer runs only on an accelerator.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from speculators import SpeculatorModel
from speculators.losses import resolve_loss_config
from torch import Tensor
from transformers import AutoConfig
from workers import serve

Conversation = dict[str, Tensor]  # It holds "tokens", "answered" and "features".


class Training:
    """One of our heads in speculators' model class, and the steps' conversations."""

    def __init__(self, folder: Path) -> None:
        job = torch.load(folder / "job.pt")
        self._steps: list[list[Conversation]] = job["steps"]
        self._is_bfloat16 = job["bf16"]
        # The fused losses need Triton and a GPU.
        self._settings = job["settings"] | {"loss_config": resolve_loss_config("kl_div", "eager")}
        # Flex attention, the default, has no backward pass on a CPU.
        self._models = {name: _build(job, name) for name in ("sdpa", "eager")}
        self._optimizers = {
            name: torch.optim.AdamW(model.parameters(), lr=job["lr"])
            for name, model in self._models.items()
        }

    def step(self, number: int, attention: str, is_packed: bool) -> dict[str, float]:
        """Train on one step's conversations, all in one row or each in a pass of its own."""
        model = self._models[attention]
        conversations = self._steps[number]
        passes = [conversations] if is_packed else [[each] for each in conversations]
        batches = [_batch(model, each) for each in passes]
        answer_tokens = sum(int(batch["loss_mask"].sum()) for batch in batches)

        started = time.perf_counter()
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=self._is_bfloat16):
                loss = self._loss(model, batch)
            (loss * batch["loss_mask"].sum() / answer_tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self._optimizers[attention].step()
        self._optimizers[attention].zero_grad()
        return {"seconds": time.perf_counter() - started}

    def gradient(self, number: int) -> Tensor:
        """Return the gradient of the head's first matrix, without taking a step."""
        model = self._models["eager"]
        loss = self._loss(model, _batch(model, self._steps[number]))
        return torch.autograd.grad(loss, model.fc.weight)[0]

    def _loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        settings = self._settings
        if _is_block(model):  # A block starts at every token of the answers, as ours do.
            settings = settings | {"max_anchors": int(batch["loss_mask"].sum())}
        _draft_tokens, loss, _metrics = model(**batch, **settings)
        return loss


def _is_block(model: Any) -> bool:
    return hasattr(model, "block_size")


def _build(job: dict[str, Any], attention: str) -> Any:
    """Build speculators' model as its training script does, and give it our head's weights."""
    config = job["config"]
    layer_config = AutoConfig.for_model(**config.get("transformer_layer_config", config))
    model = SpeculatorModel.registry[job["kind"]].from_training_args(
        layer_config,
        **job["vocabulary"],
        verifier_name_or_path=job["target"],
        target_layer_ids=job["taps"],
        draft_vocab_size=config["draft_vocab_size"],
        draft_attn_impl=attention,
        norm_before_residual=False,
        ttt_steps=job["settings"].get("ttt_steps"),
        block_size=config.get("block_size"),
        mask_token_id=config.get("mask_token_id"),
    )
    unknown_names = model.float().load_state_dict(job["weights"], strict=False).unexpected_keys
    assert not unknown_names, unknown_names
    # Our features have already been through the target's final norm.
    model.verifier_norm = torch.nn.Identity()
    return model


def _batch(model: Any, conversations: list[Conversation]) -> dict[str, Tensor]:
    """Lay conversations end to end, as speculators' data loader does."""
    hidden_size = model.hidden_size
    # An EAGLE-3 head reads each token together with the features of the token before it.
    shift = 0 if _is_block(model) else 1
    rows = []
    for number, conversation in enumerate(conversations):
        tokens = conversation["tokens"][shift:]
        row = {
            "input_ids": tokens,
            "hidden_states": conversation["features"][: len(tokens), :-hidden_size],
            "verifier_last_hidden_states": conversation["features"][shift:, -hidden_size:],
            "loss_mask": conversation["answered"][shift:],
            "position_ids": shift + torch.arange(len(tokens)),
            "document_ids": torch.full_like(tokens, number),
        }
        rows.append(row)
    return {name: torch.cat([row[name] for row in rows])[None] for name in rows[0]}


def start() -> Any:
    folder = Path(sys.argv[1])
    training = Training(folder)
    torch.save(training.gradient(0), folder / "gradient.pt")
    return training.step


if __name__ == "__main__":
    serve(start)
