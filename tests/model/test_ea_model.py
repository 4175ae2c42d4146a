import pytest
import torch

from eagle import EagleError
from eagle.model.ea_model import EaModel
from tests import support
from tests.support import TOY

CASE = support.read_lines(TOY / "expected.jsonl")[0]
PROMPT = torch.tensor([CASE["prompt"]])


def load(**options):
    paths = {"base_model_path": TOY / "target", "ea_model_path": TOY / "eagle1"}
    return EaModel.from_pretrained(**paths, device_map="cpu", **options)


@pytest.fixture(scope="module")
def model():
    tree = {name: CASE[name] for name in ("total_token", "depth", "top_k")}
    return load(use_eagle3=False, torch_dtype=torch.float32, low_cpu_mem_usage=True, **tree).eval()


def test_results_are_upstreams_ids_new_tokens_and_last_step(model):
    count = 1 + sum(accepted + 1 for accepted in CASE["accepted"][:4])
    expected = [CASE["prompt"] + CASE["output"][:count]]
    ids, new_tokens, last_step = model.eagenerate(PROMPT, max_new_tokens=count, log=True)
    assert (ids.tolist(), new_tokens, last_step) == (expected, count, 3)
    ids, new_tokens, last_step = model.naivegenerate(PROMPT, max_new_tokens=count, log=True)
    assert (ids.tolist(), new_tokens, last_step) == (expected, count, count - 1)


def test_the_stream_grows_by_each_rounds_tokens(model):
    steps = list(model.ea_generate(PROMPT, max_new_tokens=10))
    assert [ids.shape[1] - 3 for ids in steps] == [1, 3, 8, 10]
    assert torch.equal(steps[-1], model.eagenerate(PROMPT, max_new_tokens=10))


def test_the_result_is_an_ordinary_tensor(model):
    assert not model.eagenerate(PROMPT, max_new_tokens=2).is_inference()
    assert not any(torch.is_inference_mode_enabled() for _ in model.ea_generate(PROMPT, 0, 0, 0, 3))


def test_sampling_follows_torchs_seed_or_its_own(model):
    def sample(generate, torch_seed, **extra):
        torch.manual_seed(torch_seed)
        return generate(PROMPT, temperature=1.0, max_new_tokens=20, **extra).tolist()

    assert sample(model.eagenerate, 1) == sample(model.naivegenerate, 1)
    assert sample(model.eagenerate, 1) != sample(model.eagenerate, 2)
    assert sample(model.eagenerate, 1, seed=5) == sample(model.eagenerate, 2, seed=5)


def test_padded_rows_decode_as_they_do_alone(model):
    ids, mask = torch.tensor([[0, 9, 88, 8], [4, 5, 6, 7]]), torch.tensor([[0, 1, 1, 1], [1] * 4])
    both = model.eagenerate(ids, max_new_tokens=9, attention_mask=mask)
    assert both[0, 4:].tolist() == CASE["output"][:9]
    assert torch.equal(both[1:], model.eagenerate(ids[1:], max_new_tokens=9))


@pytest.mark.parametrize("limit", [{"max_length": 6}, {"stop": "t66"}, {"stop_token_ids": [66]}])
def test_each_limit_is_exact(model, limit):
    assert model.eagenerate(PROMPT, **limit).tolist() == [[9, 88, 8, 2, 59, 66]]


def test_the_tokenizer_is_the_targets(model):
    assert model.get_tokenizer() is model.tokenizer
    assert model.tokenizer("t9 t88 t8").input_ids == CASE["prompt"]


def test_tree_choices_may_be_a_list():
    _, _, last_step = load(tree_choices=[[0], [1]]).eagenerate(PROMPT, max_new_tokens=5, log=True)
    assert last_step == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.eagenerate(PROMPT[0]), r"shape \[rows, length\]"),
        (lambda model: model.eagenerate(PROMPT, max_length=3), "leaves no room"),
        (lambda model: model.eagenerate(PROMPT, temprature=1), "unknown arguments: temprature"),
        (lambda model: load(levels="many"), "levels"),
        (lambda model: EaModel.from_pretrained("a/model"), "base_model_path by keyword"),
    ],
)
def test_a_mistake_is_named(model, call, cause):
    with pytest.raises(EagleError, match=cause):
        call(model)
