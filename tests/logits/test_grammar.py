"""Under a JSON schema every answer is valid, and no forbidden draft is verified."""

import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eagle
from eagle import EagleError, SamplingParams
from eagle.core.records import Request
from eagle.models.answer_reading import answer_text
from tests import support

EOS = 257
LEAVES = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -20, "maximum": 300},
        {"type": "string", "maxLength": 4},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
        {"enum": ["red", 'ré"d', 7]},
    ]
)


def object_of(properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items, "maxItems": 2})
        | st.dictionaries(st.sampled_from(["name", "größe"]), inner).map(object_of)
    ),
    max_leaves=3,
)
PERSON = object_of({"first name": {"enum": ["Ada", "Bob"]}, "is_known": {"type": "boolean"}})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return support.TinyModel(tmp_path_factory.mktemp("json"), "llama", eos_token_id=EOS)


def answer(model, tree, schema, accept="exact", **sampling):
    method = support.make_method(model.models, model.head_folder, tree, accept=accept)
    request = Request([5, 9], SamplingParams(120, json_schema=schema, **sampling), continues=False)
    return method.new_engine(traces=True).generate([request])[0]


def assert_valid(model, generation, schema):
    assert generation.stop_reason == "eos"
    jsonschema.validate(json.loads(answer_text(model.models.target.chat, generation)), schema)


@pytest.mark.parametrize("tree", ["static", "dynamic", "auto"])
@settings(max_examples=12)
@given(schema=SCHEMAS, temperature=st.sampled_from([0.0, 1.0]), seed=st.integers(0, 99))
def test_answers_are_valid_and_equal_plain_decodings(model, tree, schema, temperature, seed):
    sampling = {"temperature": temperature, "seed": seed, "repetition_penalty": 1.1}
    drafted, plain = (answer(model, each, schema, **sampling) for each in (tree, "plain"))
    assert drafted.tokens == plain.tokens
    assert_valid(model, drafted, schema)
    matcher = model.models.processors("auto").grammars.compiled(json.dumps(schema))
    root = 1
    for each in drafted.rounds:
        texts = [drafted.tokens[:root]]
        for token, parent in zip(each.tree.tokens[1:], each.tree.parents[1:], strict=True):
            texts.append([*texts[parent], token])
        assert all(matcher.validate_tokens(text) == len(text) for text in texts)
        root += each.accept_length


@pytest.mark.parametrize("accept", ["rejection", "typical"])
@settings(max_examples=8)
@given(schema=SCHEMAS, seed=st.integers(0, 99))
def test_other_rules_keep_to_the_schema(model, accept, schema, seed):
    assert_valid(model, answer(model, "static", schema, accept, temperature=1.0, seed=seed), schema)


def test_forced_tokens_are_drafted_even_by_a_random_head(model):
    generation = answer(model, "chain", PERSON)
    assert len(generation.tokens) / len(generation.rounds) > 3


def test_the_schema_wins_over_a_minimum_length(model):
    assert_valid(model, answer(model, "chain", PERSON, min_new_tokens=100), PERSON)


def test_a_run_under_a_schemas_file_is_recorded_and_replayed(model, questions):
    Path("schema.json").write_text(json.dumps(PERSON), encoding="utf-16")
    support.write_lines("questions.jsonl", [{"question_id": 1, "turns": ["Who?"]}])
    head = ["--ea-model-path", model.head_folder, "--tree", "chain"]
    flags = ["--base-model-path", model.folder, *head, *questions, "--json-schema", "schema.json"]
    assert support.eagle("eval", *flags, "--answer-file", "live.jsonl") == 0
    Path("schema.json").unlink()
    assert support.eagle("replay", "live.jsonl", *head, "--answer-file", "again.jsonl") == 0
    (live,), (again,) = (support.read_lines(f"{name}.jsonl") for name in ("live", "again"))
    assert json.loads(live["run"]["options"]["json_schema"]) == PERSON
    assert live["choices"][0]["accept_lengths"] == again["choices"][0]["accept_lengths"]
    loaded = eagle.load(base_model_path=model.folder, drafter="none")
    assert loaded.generate(["Who?"], json_schema=PERSON)[0].text == live["choices"][0]["turns"][0]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"type": ', "not valid JSON"),
        ({"type": "colour"}, "cannot be used"),
        ({"$ref": "#/$defs/missing"}, "cannot be used"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ('{"a": ' * 100_000, "not valid JSON"),
    ],
    ids=range(5),
)
def test_a_bad_schema_is_refused(model, schema, cause):
    with pytest.raises(EagleError, match=cause):
        answer(model, "plain", schema)


# It compiles. Inside "b", more keys may follow than llguidance will keep track of.
MANY_KEYS = {f"key{number}": {"type": "null"} for number in range(2500)}
TOO_COMPLEX = {"type": "object", "properties": MANY_KEYS, "additionalProperties": False}
FAILS_LATE = object_of({"a": {"type": "boolean"}, "b": TOO_COMPLEX})


def run_to_the_end(engine):
    while engine.has_unfinished_requests:
        engine.step()


@pytest.mark.parametrize("tree", ["plain", "dynamic"])
def test_a_schema_that_fails_in_mid_answer_ends_only_its_own_request(model, tree):
    engine = support.make_method(model.models, model.head_folder, tree).new_engine()
    others = [Request([first, 9], SamplingParams(60), ignore_eos=True) for first in range(2)]
    wanted = [each.tokens for each in engine.generate(others)]
    answers = [engine.submit(request) for request in others]
    failing = engine.submit(Request([5], SamplingParams(120, json_schema=FAILS_LATE)))
    with pytest.raises(EagleError, match="JSON schema is too complex"):
        run_to_the_end(engine)
    assert failing.stop_reason == "abort"
    assert len(failing.tokens) > 5
    assert list(engine.scheduler.started) == answers  # They have not been put on hold.
    assert failing in engine.step()
    run_to_the_end(engine)
    assert [each.tokens for each in answers] == wanted


def test_a_schema_that_fails_only_below_a_rejected_draft_fails_nothing(model):
    schema = {"anyOf": [{"const": "a text"}, object_of({"b": TOO_COMPLEX})]}
    tokenizer = support.byte_tokenizer()
    grammars = model.models.processors("auto").grammars
    tokens = []
    grammar = grammars.start(grammars.compiled(json.dumps(schema)), tokens)
    drafted = tuple(tokenizer.encode('{"b": {"key1": null, "key2'))
    for token in tokenizer.encode('"a text"'):
        assert grammar.after(drafted) is None
        assert grammar.permits((token,))
        tokens.append(token)
        assert grammar.failure() is None
    assert grammar.after(()).only == EOS
