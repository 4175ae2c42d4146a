"""The libraries' own Python runs this. Their classes save random heads, with what each drafts."""

import json
import re
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

TAPS = [1, 2, 3, 5, 6]
GEMMA4 = {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 5.0}


class Arguments(dict):
    __getattr__ = dict.__getitem__


def random(head):
    for name, tensor in [*head.named_parameters(), *head.named_buffers()]:
        if tensor.is_floating_point() and not re.search("rotary|embed_scale", name):
            tensor.normal_(float(bool(re.search("norm|scalar", name))), 0.2)
    return head.eval()


def sizes(target):
    names = "vocab_size hidden_size num_attention_heads num_key_value_heads num_hidden_layers"
    own = {name: getattr(target.config, name) for name in names.split()}
    return own | {"intermediate_size": 48, "head_dim": 8, "max_position_embeddings": 256}


def with_small_heads(head, hidden, logits, previous, confidence):
    if head.markov_head is not None:
        logits = head.markov_head.apply_block_logits(
            logits[:, None], token_ids=previous[None, None], hidden_states=hidden[:, None]
        )[:, 0]
    chances = logits.softmax(-1)[0]
    if head.confidence_head is not None:
        limit = confidence(hidden, prev_token_ids=previous[None]).sigmoid()[0, :, None]
        chances = chances * (limit / chances.amax(-1, keepdim=True)).clamp(max=1)
    return chances


def deepspec(family, kind, target, states, text, previous, **arguments):
    module = f"deepspec.modeling.{kind}.{family}"
    __import__(f"{module}.config")
    if family == "gemma4":
        base = AutoConfig.for_model("gemma4", text_config=sizes(target) | GEMMA4)
    else:
        base = AutoConfig.for_model("qwen3", **sizes(target))
    arguments = Arguments(arguments, target_layer_ids=TAPS, target_model_name_or_path="target")
    config = sys.modules[f"{module}.config"].build_draft_config(
        target_config=base, model_args=arguments
    )
    config._attn_implementation = "sdpa"
    head = random(getattr(sys.modules[module], config.architectures[0])(config))
    taps = torch.cat([states[layer + 1] for layer in TAPS], -1)[:, : len(text) - 1]
    if kind == "eagle3":
        cache, tokens, levels = DynamicCache(), torch.tensor([text[1:]]), []
        for token in [*previous[1:], 0]:
            start = cache.get_seq_length()
            positions = torch.arange(start, start + tokens.shape[1])[None]
            taps = head.extend_draft_cache(taps, tokens, positions, cache)
            levels.append(head.compute_logits(taps)[0, 0].softmax(-1))
            tokens = torch.tensor([[token]])
        return head, torch.stack(levels)
    hidden = head._forward_backbone(
        target_hidden_states=taps,
        noise_embedding=head.embed_tokens(torch.tensor([[text[-1]] + [head.mask_token_id] * 4])),
        position_ids=torch.arange(len(text) + 4)[None],
    )
    logits = head.compute_logits(hidden)
    return head, with_small_heads(head, hidden, logits, previous, head.predict_confidence_step)


def specforge_block(target, states, text, previous, **nested):
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"num_hidden_layers": 2, "num_target_layers": 8, "block_size": 5}
    own["dflash_config"] = {"mask_token_id": 95, "target_layer_ids": TAPS, **nested}
    config = AutoConfig.for_model("qwen3", **sizes(target) | own)
    config._attn_implementation = "eager"
    head = random((DSparkDraftModel if nested else DFlashDraftModel)(config))
    hidden = head(
        target_hidden=torch.cat([states[layer + 1] for layer in TAPS], -1)[:, : len(text) - 1],
        noise_embedding=target.model.embed_tokens(torch.tensor([[text[-1]] + [95] * 4])),
        position_ids=torch.arange(len(text) + 4)[None],
    )
    logits = target.lm_head(hidden)
    if not nested:
        return head, logits[0, 1:].softmax(-1)
    return head, with_small_heads(head, hidden, logits, previous, head.predict_confidence)


def domino_chances(head, target, states, text, previous):
    """Each level's probabilities from SpecForge's `head`, along the tokens `previous`."""
    embed = target.model.embed_tokens
    taps = torch.cat([states[layer + 1] for layer in head.target_layer_ids], -1)
    hidden = head(
        target_hidden=taps[:, : len(text) - 1],
        noise_embedding=embed(torch.tensor([[text[-1]] + [head.mask_token_id] * 4])),
        position_ids=torch.arange(len(text) + 4)[None],
    )
    logits = head.apply_logits_head(
        target.lm_head(hidden)[:, None],
        prev_token_embeddings=embed(previous)[None, None],
        hidden_states=hidden[:, None],
    )
    return logits[0, 0, 0 if head.shift_label else 1 :].softmax(-1)


def specforge_domino(target, states, text, previous, **nested):
    from specforge.modeling.draft.domino import DominoDraftModel

    own = {"num_hidden_layers": 2, "num_target_layers": 8, "block_size": 5}
    own["dflash_config"] = {"mask_token_id": 95, "target_layer_ids": TAPS, **nested}
    own["dflash_config"] |= {"gru_hidden_dim": 12, "emb_dim": 8}
    config = AutoConfig.for_model("qwen3", **sizes(target) | own)
    config._attn_implementation = "eager"
    head = random(DominoDraftModel(config))
    return head, domino_chances(head, target, states, text, previous)


def peagle_chances(head, target, states, text):
    """Each level's probabilities from the training pass of speculators' `head`, at the text's end.

    The pass returns no logits, so they are caught on their way to its loss.
    """
    from speculators.models.peagle import core

    levels = head.config.speculators_config.proposal_methods[0].speculative_tokens
    root = len(text) - 2
    length = root + levels
    anchors = torch.tensor([*range(length), *[root] * (levels - 1)])
    depths = torch.tensor([*[0] * length, *range(1, levels)])
    caught = []
    core.generate_cod_sample_indices = lambda **_: (anchors, depths)
    core.compute_metrics = lambda logits, **_: (caught.append(logits[0]), None)

    layers = head.config.eagle_aux_hidden_state_layer_ids or [2, 4, 5]
    taps = torch.cat([states[layer] for layer in layers], -1)[:, : root + 1]
    taps = torch.nn.functional.pad(taps, (0, 0, 0, levels - 1))
    ids = torch.tensor([text[1:] + [0] * (levels - 1)])
    last_states = torch.zeros(1, length, target.config.hidden_size)
    head(taps, ids, torch.zeros_like(ids), verifier_last_hidden_states=last_states)

    chances = caught[0][anchors == root].softmax(-1)
    if head.d2t is None:
        return chances
    own_ids = torch.arange(len(head.d2t)) + head.d2t
    return torch.zeros(levels, target.config.vocab_size).index_copy(1, own_ids, chances)


def speculators_peagle(family, target, states, text, previous, layer=(), **options):
    from speculators.models.peagle import PEagleDraftModel

    options = {"draft_vocab_size": 96, "target_layer_ids": [1, 3, 6]} | options
    if options["draft_vocab_size"] == 48:
        options["t2d"] = torch.arange(96) % 2 == 1
        options["d2t"] = torch.arange(48) + 1
    head = PEagleDraftModel.from_training_args(
        AutoConfig.for_model(family, **sizes(target) | {"num_hidden_layers": 2} | dict(layer)),
        verifier_name_or_path=target.name_or_path,
        draft_attn_impl="eager",
        mask_token_id=95,
        num_depths=5,
        **options,
    )
    return random(head), peagle_chances(head, target, states, text)


def specforge_eagle3(target, states, text, previous, **changes):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    own = {"num_hidden_layers": 1, "draft_vocab_size": 96}
    own["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}
    head = random(
        LlamaForCausalLMEagle3(AutoConfig.for_model("llama", **sizes(target) | own | changes))
    )
    taps = torch.cat([states[layer + 1] for layer in (1, 3, 5)], -1)[:, : len(text) - 1]
    inputs, tokens, levels = head.project_hidden_states(taps), text[1:], []
    for token in [*previous[1:].tolist(), 0]:
        count = len(tokens)
        positions = torch.arange(count)[None]
        hidden = head.backbone(
            head.embed_input_ids(torch.tensor([tokens])),
            inputs,
            None,
            torch.full((count, count), -torch.inf).triu(1)[None, None],
            positions.expand(3, 1, -1) if "mrope" in str(changes) else positions,
        )[:, -1:]
        levels.append(head.compute_logits(hidden)[0, 0].softmax(-1))
        inputs, tokens = torch.cat([inputs, hidden], 1), [*tokens, token]
    return head, torch.stack(levels)


def cases():
    block = {"num_draft_layers": 2, "block_size": 5, "mask_token_id": 95, "num_anchors": 4}
    dflash = block | {"markov_rank": 0, "confidence_head_alpha": 0}
    dspark = block | {"markov_rank": 8, "confidence_head_alpha": 1}
    dspark |= {"markov_head_type": "vanilla", "confidence_head_with_markov": True}
    eagle3 = {"ttt_length": 3, "step_loss_decay": 0.8, "draft_num_hidden_layers": 1}
    for family in ("qwen3", "gemma4"):
        yield f"deepspec-{family}-dflash", deepspec, (family, "dspark"), dflash
        yield f"deepspec-{family}-dspark", deepspec, (family, "dspark"), dspark
        yield f"deepspec-{family}-eagle3", deepspec, (family, "eagle3"), eagle3
    yield "specforge-dflash", specforge_block, (), {}
    for kind in ("vanilla", "gated", "rnn"):
        nested = {"markov_rank": 8, "markov_head_type": kind, "confidence_head_alpha": 1.0}
        yield (
            f"specforge-{kind}",
            specforge_block,
            (),
            nested | {"confidence_head_with_markov": True},
        )
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 0.707, "mscale_all_dim": 0.707}
    yield "specforge-eagle3", specforge_eagle3, (), {}
    yield "specforge-eagle3.1", specforge_eagle3, (), {"fc_norm": True}
    yield "specforge-yarn", specforge_eagle3, (), {"rope_scaling": yarn}
    mrope = {"rope_type": "mrope", "mrope_section": [2, 1, 1]}
    yield "specforge-mrope", specforge_eagle3, (), {"rope_scaling": mrope}
    for shift_label in (False, True):
        for prefix in (0, 1, 2):
            nested = {"shift_label": shift_label, "pure_draft_prefix_len": prefix}
            yield f"specforge-domino-{shift_label}-{prefix}", specforge_domino, (), nested
    window = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    window["use_sliding_window"] = True
    norms = {"norm_before_residual": True, "norm_before_fc": True, "draft_vocab_size": 48}
    yield "speculators-peagle", speculators_peagle, ("llama",), {}
    yield "speculators-peagle-norms", speculators_peagle, ("llama",), norms
    yield (
        "speculators-peagle-qwen3",
        speculators_peagle,
        ("qwen3",),
        {"layer": window, "fc_norm": True},
    )


if __name__ == "__main__":
    job = json.loads(Path("job.json").read_text())
    target, text = AutoModelForCausalLM.from_pretrained(job["target"]), job["text"]
    torch.manual_seed(0)
    with torch.no_grad():
        states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
        previous = torch.tensor([text[-1], *job["drafted"]])
        for name, run, names, options in cases():
            if not name.startswith(job["library"]):
                continue
            head, drafts = run(*names, target, states, text, previous, **options)
            head.save_pretrained(f"saved/{name}")
            torch.save(drafts, f"saved/{name}.pt")
