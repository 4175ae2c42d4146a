"""What `Model.generate` returns, and how it is shown in a terminal and in a notebook."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate, pairwise

from eagle.core.records import Generation, Round, StopReason
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.report.display import number
from eagle.models.answer_reading import detokenized
from eagle.text.chat import Chat

_SHOWN_CHARACTERS = 60
_SHOWN_ANSWERS = 20
_DRAFTED_STYLE = "background:rgba(0,158,115,.25)"


@dataclass(frozen=True, repr=False)
class Answer:
    text: str  # It has no closing EOS or stop string. It is empty if the model has no tokenizer.
    token_ids: list[int]
    prompt_ids: list[int]
    rounds: list[Round] = field(compare=False)  # The first token comes before the first round.
    stop_reason: StopReason | None
    lossy: bool  # The acceptance rule does not keep the target's distribution.
    _totals: Totals = field(compare=False)
    _token_texts: list[str] = field(compare=False)

    @staticmethod
    def of(generation: Generation, chat: Chat | None, levels: int, lossy: bool) -> "Answer":
        tokens, text = generation.tokens, detokenized(chat, generation) if chat else None
        return Answer(
            text=text.read() if text else "",
            token_ids=list(tokens),
            prompt_ids=generation.request.prompt,
            rounds=list(generation.rounds),
            stop_reason=generation.stop_reason,
            lossy=lossy,
            _totals=Totals.of(generation, levels),
            _token_texts=text.token_texts if text else [f" {token}" for token in tokens],
        )

    @property
    def tau(self) -> float | None:
        """The mean tokens per round, including the target's own. It is None without a round."""
        return self._totals.tau

    @property
    def n_alpha(self) -> list[float | None]:
        """The acceptance rate at each level."""
        return self._totals.n_alpha

    @property
    def tokens_per_second(self) -> float | None:
        """The speed, including the prefill."""
        return self._totals.tokens_per_second

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        text = self.text[:_SHOWN_CHARACTERS] + ("..." if len(self.text) > _SHOWN_CHARACTERS else "")
        return f"Answer({text!r}, {self._figures()})"

    def _repr_html_(self) -> str:
        """Show the text with the accepted drafts highlighted."""
        # In a <pre>, a notebook does not render text between dollar signs as mathematics.
        text = f'<pre style="white-space:pre-wrap">{"".join(self._spans())}</pre>'
        legend = f'<span style="{_DRAFTED_STYLE}">accepted drafts</span>'
        return f"{text}<small>{legend}; {self._figures()}</small>"

    def _figures(self) -> str:
        return f"{_figures(self._totals, self.lossy)}, stopped at {self.stop_reason}"

    def _spans(self) -> Iterator[str]:
        yield escape("".join(self._token_texts[:1]))
        ends = pairwise(accumulate((each.accept_length for each in self.rounds), initial=1))
        for count, (each, (start, end)) in enumerate(zip(self.rounds, ends, strict=True), 1):
            texts = [escape(text) for text in self._token_texts[start:end]]
            title = f"Round {count}: {each.accepted} of {each.nodes} nodes accepted"
            drafted, own = "".join(texts[: each.accepted]), "".join(texts[each.accepted :])
            highlighted = f'<span style="{_DRAFTED_STYLE}">{drafted}</span>'
            yield f'<span title="{title}">{highlighted}{own}</span>'


class Answers(list[Answer]):
    """A list with one answer for each prompt. Its figures pool the rounds of all the answers."""

    @property
    def tau(self) -> float | None:
        return self._totals.tau

    @property
    def n_alpha(self) -> list[float | None]:
        return self._totals.n_alpha

    @property
    def tokens_per_second(self) -> float | None:
        return self._totals.tokens_per_second

    @property
    def _totals(self) -> Totals:
        return pool(answer._totals for answer in self)

    def _repr_html_(self) -> str:
        figures = _figures(self._totals, any(answer.lossy for answer in self))
        shown = f"; the first {_SHOWN_ANSWERS} are shown" if len(self) > _SHOWN_ANSWERS else ""
        parts = [f"<b>{len(self)} answers: {figures}{shown}</b>"]
        return "<hr>".join(parts + [answer._repr_html_() for answer in self[:_SHOWN_ANSWERS]])


def _figures(totals: Totals, lossy: bool) -> str:
    return (
        f"{totals.new_tokens} tokens, {totals.rounds} rounds, tau {number(totals.tau)}, "
        f"{number(totals.tokens_per_second, 1)} tokens/s" + (", lossy" if lossy else "")
    )
