"""--drafter memory copies from earlier answers, and shows nobody another's text."""

from hypothesis import given
from hypothesis import strategies as st

import eagle as package
from eagle import SamplingParams
from eagle.core.records import Request
from eagle.drafters.memory import Memory
from eagle.evaluation import stats
from tests import support
from tests.support import TOY, TOY_TARGET, eagle, refusal

CHAIN = {"drafter": "memory", "tree": "chain", "levels": 4}
TEXTS = st.lists(st.integers(0, 2), max_size=20)


def load(**options):
    return package.load(base_model_path=TOY / "target", device="cpu", max_new_tokens=16, **options)


@given(st.lists(st.tuples(st.sampled_from("ab"), TEXTS, TEXTS), max_size=8))
def test_it_holds_exactly_the_latest_answers_that_fit(texts):
    whole, latest = Memory(30), Memory(30)
    for text in texts:
        whole.remember(*text)
    while sum(len(answer) for *_, answer in texts) > 30:
        texts = texts[1:]
    for text in texts:
        latest.remember(*text)
    assert (whole._followers, whole.num_tokens) == (latest._followers, latest.num_tokens)


def test_a_repeated_answer_is_copied_but_only_for_its_owner():
    engine = load().engine(**CHAIN)
    sampling = SamplingParams(16, 1.0, seed=0)
    asked = [Request([9, 88, 8], sampling, owner=name) for name in ("a", "b", "a")]
    answers = [engine.generate([request])[0] for request in asked]
    assert [len(each.rounds) for each in answers] == [15, 15, 3]
    assert answers[0].tokens == answers[2].tokens


def test_it_merges_in_batches_and_its_traces_hold_only_the_answers_own_tokens():
    model, prompts = (
        load(ea_model_path=TOY / "eagle1", temperature=0.5, seed=0),
        [[9, 88, n] for n in range(6)],
    )
    model.generate(prompts, drafter="eagle+lookup+memory", seed=1)
    answers = model.generate(
        prompts * 2, drafter="eagle+lookup+memory", batch_size=4, trace_trees=True
    )
    assert answers == model.generate(prompts * 2, drafter="none")
    rounds = [(answer, each) for answer in answers for each in answer.rounds]
    assert any("memory" in each.sources for _, each in rounds)
    assert any(each.nodes > each.accepted for _, each in rounds)
    for answer, each in rounds:
        assert (len(each.tree.tokens), each.tree.probabilities) == (each.accepted + 1, None)
        assert {*each.tree.tokens} <= {*answer.token_ids}


def test_it_is_filled_from_a_file_and_no_arm_of_a_sweep_copies_another(ours, capsys):
    flags = [
        *TOY_TARGET,
        "--drafter",
        "memory",
        "--tree",
        "chain",
        "--question-file",
        "questions.jsonl",
    ]
    flags += ["--max-new-tokens", 12]
    assert eagle("eval", *flags, "--answer-file", "a.jsonl") == 0
    assert eagle("eval", *flags, "--answer-file", "b.jsonl", "--memory-file", "plain.jsonl") == 0
    assert stats("b.jsonl")["tau"] > 1.5 * stats("a.jsonl")["tau"]
    assert "learning" in stats("a.jsonl")["model_id"]
    theirs = support.foreign("theirs.jsonl", new_tokens=[4, 4])
    assert "`eagle eval`" in refusal(capsys, "eval", *flags, "--memory-file", theirs)
    assert "cannot be replayed" in refusal(
        capsys, "replay", "plain.jsonl", *flags[:8], "--answer-file", "c.jsonl"
    )
    grid = {"drafter": ["memory"], "tree": ["chain"], "levels": [5, 6]}
    runs = load().sweep(grid, question_file="questions.jsonl", max_new_tokens=12)
    assert max(run["tau"] for run in runs) < 1.1 * stats("a.jsonl")["tau"]
