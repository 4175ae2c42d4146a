import io
import re

from tests.support import TOY_FLAGS, eagle

FLAGS = [*TOY_FLAGS, "--max-new-tokens", 8, "--tree", "chain"]


def test_a_conversation_keeps_its_history_until_it_is_cleared(monkeypatch, capsys):
    lines = ["t9 t88 t8", "", "t3", "t1 " * 300, "/clear", "t3", "/exit", "t4"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert eagle("chat", *FLAGS) == 0
    printed = capsys.readouterr()
    first, second, fresh = printed.out.splitlines()
    assert re.findall(r"^(\d+) tokens, .* tau ", printed.err, re.MULTILINE) == ["8"] * 3
    assert "no room for an answer" in printed.err
    for prompt, answer in (("t9 t88 t8", first), (f"t9 t88 t8 {first} t3", second), ("t3", fresh)):
        assert eagle("generate", prompt, *FLAGS) == 0
        assert capsys.readouterr().out == f"{answer}\n"


def test_tokens_are_coloured_by_who_earned_them(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("t9 t88 t8"))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert eagle("chat", *FLAGS) == 0
    assert capsys.readouterr().out.startswith("\x1b[33mt2\x1b[0m\x1b[32m t59\x1b[0m\x1b[33m t66")


def test_the_same_message_is_sampled_anew_and_a_seed_repeats_the_whole_chat(monkeypatch, capsys):
    def answers(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("t9\n/clear\nt9"))
        assert eagle("chat", *FLAGS, "--temperature", 20, *flags) == 0
        return capsys.readouterr().out.splitlines()

    assert len({*answers(), *answers()}) == 4
    first, second = answers("--seed", 3)
    assert first != second
    assert answers("--seed", 3) == [first, second]
