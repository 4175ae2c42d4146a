"""The default pool is sized by what the target and its drafters really cache."""

import pytest
import torch

from eagle.backends.cpu.hardware import CpuHardware
from eagle.core.pages import PAGE
from tests import support

MEMORY = 2**24
POOL_BYTES = MEMORY // 4  # A CPU's share.
FEATURE_BYTES = 4 * 32 * 4  # Four float32 states of a tiny model's width.


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr(CpuHardware, "available_memory", lambda self: MEMORY)


@pytest.mark.parametrize(
    ("variant", "numbers"),
    [
        ("qwen3", 3 * 2 * 2 * 16),  # Its heads are twice as wide as hidden size / heads.
        ("glm4-moe", 3 * 2 * 2 * 16),
        ("gemma4", 2 * 2 * 8 + 2 * 2 * 16),  # Two of its four layers share the others' keys.
        ("deepseek-v3", 3 * (12 + 4)),  # It caches a latent vector and one rotated key.
        ("bloom", 3 * 2 * 32),
    ],
)
def test_the_pool_counts_the_numbers_that_a_token_really_takes(tiny, variant, numbers):
    models = support.load_models(tiny(variant).folder)
    assert models.pool_limits.tokens == POOL_BYTES // (4 * numbers + FEATURE_BYTES)


@pytest.mark.parametrize("drafter", ["head", "model"])
@torch.inference_mode()
def test_a_drafters_cache_is_counted_and_limited(tiny, drafter):
    models = support.load_models(tiny("llama").folder)
    tokens_alone = models.pool_limits.tokens
    if drafter == "head":
        engine = support.make_engine(models, tiny("llama").head_folder, "chain")
        pages = engine.speculation.drafters["eagle"].pages
    else:
        options = {"drafter_path": str(tiny("qwen3").folder), "tree": "chain"}
        engine = support.make_engine(models, None, options)
        pages = engine.speculation.drafters["model"].decoder.pages
    stores = [models.decoder.pages.store(), pages.store()]
    support.run(engine, [1, 2, 3], 4)
    token_bytes = sum(store.page_bytes for store in stores) // PAGE
    assert engine.limits.tokens == POOL_BYTES // (token_bytes + FEATURE_BYTES) < tokens_alone
    assert stores[1].max_pages == stores[0].max_pages < 1.2 * engine.limits.tokens / PAGE
