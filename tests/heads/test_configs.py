"""What a plug-in's author relies on: the checks of its `Config`, and the example in `Head`."""

import inspect
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import pytest
from gru_head import GruHead
from pydantic import Field

import eagle.heads.layouts.table  # noqa: F401 (it imports every model of a config.json)
from eagle import EagleError
from eagle.heads import Eagle3Config, Eagle3Head, Head, HeadConfig
from eagle.heads.kind import HeadKind
from eagle.heads.validation import ConfigKeys
from eagle.registry import REGISTRY
from eagle.testing import check_plugin


def head_with_options(head_base, config_base):
    @dataclass(frozen=True, kw_only=True)
    class Config(config_base):
        share: float = 0.1
        width: Annotated[int, Field(gt=0)] = 8
        sizes: tuple[int, ...] = (1, 2)
        names: list[str] = field(default_factory=list)
        loose: int = None

    return type("WithOptions", (head_base,), {"Config": Config, "__module__": __name__})


@pytest.fixture(params=[(GruHead, HeadConfig), (Eagle3Head, Eagle3Config)], ids=["step", "eagle3"])
def kind(request):
    return HeadKind("mine:WithOptions", head_with_options(*request.param))


def test_a_plug_ins_fields_survive_config_json(toy, kind):
    stored = json.loads(json.dumps(kind.new_fields(toy.target.shape)))
    config = kind.parse_config(stored | {"share": 1, "names": ["a"]}, "config.json")
    assert type(config) is kind.cls.Config
    assert (config.share, config.sizes, config.names, config.loose) == (1, (1, 2), ["a"], None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"width": "much"}, 'width cannot be "much". Input should be a valid integer'),
        ({"width": 0}, "width cannot be 0. Input should be greater than 0"),
        ({"draft_vocab_size": 1.5}, "draft_vocab_size must be a positive integer, but it is 1.5"),
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_by_its_file_and_its_key(toy, kind, changes, cause):
    with pytest.raises(EagleError, match=re.escape(f"head/config.json: {cause}")):
        kind.parse_config(kind.new_fields(toy.target.shape) | changes, "head/config.json")


def test_a_stored_head_opens_even_if_a_plain_type_hint_is_inexact(toy, kind):
    stored = kind.new_fields(toy.target.shape) | {"share": None, "loose": 0.5}
    config = kind.parse_config(stored, "config.json")
    assert (config.share, config.loose) == (None, 0.5)


def test_an_annotation_that_only_type_checkers_can_resolve_is_allowed(toy):
    @dataclass(frozen=True, kw_only=True)
    class Config(HeadConfig):
        sizes: "NotImported[int]" = (1,)  # noqa: F821

    kind = HeadKind("mine:Lazy", type("Lazy", (GruHead,), {"Config": Config}))
    fields = kind.new_fields(toy.target.shape) | {"sizes": [2, 3]}
    assert kind.parse_config(fields, "config.json").sizes == (2, 3)


def test_every_key_of_a_built_in_config_has_a_description():
    for name in REGISTRY["head"]:
        HeadKind.named(name)
    models = [ConfigKeys]
    for model in models:
        models += model.__subclasses__()
    declared = [model for model in models if model.__name__ != "OneKey"]
    fields = [each for model in declared for each in model.model_fields.values()]
    assert len(fields) > 40
    assert all(each.description for each in fields)


def test_the_example_in_the_docstring_of_head_keeps_the_contracts(monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", inspect.getdoc(Head), re.DOTALL)
    Path("residual_example.py").write_text(example)
    monkeypatch.syspath_prepend(Path.cwd())
    passed = [line.partition(":")[0] for line in check_plugin(head="residual_example:ResidualHead")]
    assert passed == ["save and load", "lossless", "batch equals single"]
