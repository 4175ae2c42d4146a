"""model.generate(..., custom_generate=Speculator(...)) gives what stock generate gives."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationMixin

from eagle import EagleError
from eagle.model.speculator import Speculator
from tests.support import TOY

ONE = {"input_ids": torch.tensor([[9, 88, 8]]), "attention_mask": torch.ones(1, 3).long()}
RAGGED = {
    "input_ids": torch.tensor([[0, 0, 9, 88, 8], [40, 19, 32, 86, 56]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1] * 5]),
}
# The engine would prefill these apart, and moves the last row into the place of one that ends.
_UNEVEN = torch.tensor([[0] * (90 - n) + list(range(1, n + 1)) for n in (3, 90, 7, 2)])
UNEVEN = {"input_ids": _UNEVEN, "attention_mask": (_UNEVEN > 0).long()}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(TOY / "target")


def both(model, speculator, **arguments):
    results = []
    for extra in ({}, {"custom_generate": speculator}):
        torch.manual_seed(3)
        results.append(
            model.generate(**{"max_new_tokens": 30, "pad_token_id": 0} | arguments, **extra)
        )
    return results


def test_stop_strings_work_given_a_tokenizer(tiny):
    model, tokenizer = tiny().stock, tiny().models.target.chat.tokenizer
    free = model.generate(**ONE, max_new_tokens=30)[0, 3:]
    letters = [text for text in map(tokenizer.decode, free[4:]) if text.isascii()]
    stops = {"stop_strings": letters[0], "tokenizer": tokenizer}
    stock, ours = both(model, Speculator(drafter="lookup"), **ONE, **stops)
    assert torch.equal(ours, stock)
    assert ours.shape[1] < 33


@pytest.mark.parametrize("inputs", [ONE, RAGGED], ids=["one", "ragged"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3},
        {"do_sample": True, "temperature": 0.2, "top_p": 0.9},
        {"do_sample": True, "temperature": 0.2, "num_return_sequences": 2},
        {"eos_token_id": list(range(0, 96, 7)), "min_new_tokens": 4},
        {"eos_token_id": list(range(0, 96, 7)), "do_sample": True, "temperature": 0.2},
        {"prefix_allowed_tokens_fn": lambda row, ids: [n for n in range(96) if n % 9 != row]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 5 == 0]},
    ],
    ids=["greedy", "penalties", "sampled", "several", "eos", "sampled eos", "by row", "criteria"],
)
def test_the_ids_are_stock_generates(model, inputs, options):
    speculator = Speculator(ea_model_path=TOY / "eagle3", nodes=20)
    stock, ours = both(model, speculator, **inputs, **options)
    assert ours.tolist() == stock.tolist()
    assert max(max(row, default=0) for row in speculator.accept_lengths) > 1


@pytest.mark.parametrize("first_eos", range(3))
def test_rows_of_very_unequal_lengths_keep_their_places(model, first_eos):
    speculator = Speculator(ea_model_path=TOY / "eagle3", nodes=20)
    stock, ours = both(model, speculator, **UNEVEN, eos_token_id=list(range(first_eos, 96, 11)))
    assert ours.tolist() == stock.tolist()


@pytest.mark.parametrize("variant", ["gpt2", "gemma2", "bloom", "mamba"])
def test_any_model_in_memory_runs_with_a_draft_model(tiny, variant):
    speculator = Speculator(drafter_path=tiny("gpt2").folder, schedule="heuristic")
    stock, ours = both(tiny(variant).stock, speculator, **ONE)
    assert ours.tolist() == stock.tolist()
    assert speculator.accept_lengths[0][0] == (6 if variant == "gpt2" else 1)


def test_a_processor_with_a_state_sees_each_position_once_and_no_rejected_draft(model):
    seen = []

    def processor(ids, scores):
        seen.append(ids.tolist())
        return scores

    flags = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    stock, ours = both(
        model, Speculator(drafter="lookup"), **ONE, logits_processor=[processor], **flags
    )
    assert seen[:30] == seen[30:]
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[name], stock[name], atol=1e-4, rtol=0)
    ours.sequences[0, 0] = 1  # an ordinary tensor


def test_a_streamer_gets_the_prompt_each_token_and_the_end(model):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    streamer, speculator = Streamer(), Speculator(ea_model_path=TOY / "eagle1")
    ids = model.generate(**ONE, max_new_tokens=12, custom_generate=speculator, stream_to=streamer)
    assert streamer == [*ids[0].tolist(), "end"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"inputs_embeds": torch.zeros(1, 3, 32)}, "inputs_embeds"),
        ({"past_key_values": DynamicCache()}, "a cache of yours"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_it_would_silently_ignore_is_refused(model, arguments, cause):
    with pytest.raises(EagleError, match=cause):
        model.generate(**ONE, max_new_tokens=3, custom_generate=Speculator(), **arguments)


def test_an_unknown_option_is_refused():
    with pytest.raises(EagleError, match="no option temperature"):
        Speculator(temperature=1)


def test_transformers_is_left_as_it_was_after_the_last_speculator():
    speculator = Speculator(drafter="lookup")
    assert GenerationMixin._extract_generation_mode_kwargs.__module__.startswith("eagle")
    del speculator
    gc.collect()
    assert GenerationMixin._extract_generation_mode_kwargs.__module__.startswith("transformers")
