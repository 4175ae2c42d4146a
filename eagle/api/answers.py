"""What `Model.generate` returns, and how it is shown in a terminal and in a notebook."""

from dataclasses import dataclass, field
from html import escape

from eagle.core.records import Generation, Round, StopReason
from eagle.evaluation.analysis.metrics import Totals, pool
from eagle.evaluation.report.formatting import number
from eagle.models.answer_reading import detokenized
from eagle.text.chat import Chat

_MAX_REPR_CHARACTERS = 60
_MAX_SHOWN_ANSWERS = 20
_DRAFTED_STYLE = "background:rgba(0,158,115,.25)"


@dataclass(frozen=True, repr=False)
class Answer:
    """The answer to one prompt, with a record of every round that produced it.

    `str(answer)` is its text, and a notebook shows that text with the accepted drafts highlighted.
    Comparing two answers with `==` ignores their rounds and their timings.
    """

    text: str
    """The answer's text, without the EOS token or the stop string that ended it. The text is empty
    if the model has no tokenizer."""
    token_ids: list[int]
    """The generated tokens. If an EOS token ended the answer, it is the last one."""
    prompt_ids: list[int]
    """The prompt's tokens, after the chat template was applied."""
    rounds: list[Round] = field(compare=False)
    """One record for each round, with fields such as `accepted`, `accept_length`, `nodes`,
    `levels`, `ended_by` and `round_time`. The answer's first token comes from the prefill, so it
    belongs to no round."""
    stop_reason: StopReason | None
    """Why the answer ended, such as `eos`, `stop_string`, `max_new_tokens` or `context_limit`."""
    lossy: bool
    """Whether the acceptance rule could change the target's distribution, as `typical` does when
    sampling."""
    logprobs: list[float] | None = field(compare=False)
    """With `logprobs=True`, the log-probability of each of `token_ids`. It is taken after the
    temperature, over the whole vocabulary, and before any penalty, top-k or top-p."""
    _totals: Totals = field(compare=False)
    _token_texts: list[str] = field(compare=False)

    @staticmethod
    def of(generation: Generation, chat: Chat | None, levels: int, lossy: bool) -> "Answer":
        """Make an `Answer` from an engine's result. `chat` is None if there is no tokenizer."""
        if chat is None:
            text = ""
            token_texts = [f" {token}" for token in generation.tokens]
        else:
            answer_text = detokenized(chat, generation)
            text = answer_text.read()
            token_texts = answer_text.token_texts
        logprobs = None
        if generation.request.logprobs is not None:
            logprobs = [score.log_probability for score in generation.token_scores]
        return Answer(
            text=text,
            token_ids=list(generation.tokens),
            prompt_ids=generation.request.prompt,
            rounds=list(generation.rounds),
            stop_reason=generation.stop_reason,
            lossy=lossy,
            logprobs=logprobs,
            _totals=Totals.of(generation, levels),
            _token_texts=token_texts,
        )

    @property
    def tau(self) -> float | None:
        """The mean number of tokens that a round emitted, or None if the answer has no round.

        This counts the accepted drafts and the target's own token, so plain decoding has tau 1.
        """
        return self._totals.tau

    @property
    def n_alpha(self) -> list[float | None]:
        """The acceptance rate at each level of the draft, given that earlier levels were accepted.

        The rate is None for a level that no round reached.
        """
        return self._totals.n_alpha

    @property
    def tokens_per_second(self) -> float | None:
        """The number of generated tokens, divided by the time of the prefill and all the rounds."""
        return self._totals.tokens_per_second

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        text = self.text
        if len(text) > _MAX_REPR_CHARACTERS:
            text = text[:_MAX_REPR_CHARACTERS] + "..."
        return f"Answer({text!r}, {self._figures()})"

    def _repr_html_(self) -> str:
        """Show the text in a notebook, with the accepted drafts highlighted."""
        # In a <pre>, a notebook does not render text between dollar signs as mathematics.
        text = f'<pre style="white-space:pre-wrap">{self._highlighted_text()}</pre>'
        legend = f'<span style="{_DRAFTED_STYLE}">accepted drafts</span>'
        return f"{text}<small>{legend}; {self._figures()}</small>"

    def _figures(self) -> str:
        return f"{_describe_totals(self._totals, self.lossy)}, stopped at {self.stop_reason}"

    def _highlighted_text(self) -> str:
        """Return the text as HTML: the prefill's token, and then a span for each round."""
        escaped_tokens = [escape(text) for text in self._token_texts]
        html = escaped_tokens[:1]
        start = 1
        for round_number, record in enumerate(self.rounds, 1):
            round_tokens = escaped_tokens[start : start + record.accept_length]
            start += record.accept_length

            drafted_text = "".join(round_tokens[: record.accepted])
            target_text = "".join(round_tokens[record.accepted :])
            title = f"Round {round_number}: {record.accepted} of {record.nodes} nodes accepted"
            highlighted = f'<span style="{_DRAFTED_STYLE}">{drafted_text}</span>'
            html.append(f'<span title="{title}">{highlighted}{target_text}</span>')
        return "".join(html)


class Answers(list[Answer]):
    """A list with `n` answers for each prompt, in the order of the prompts.

    Its figures pool the rounds of all the answers, so a long answer weighs more than a short one.
    """

    @property
    def tau(self) -> float | None:
        """The mean number of tokens that a round emitted, or None if no answer has a round."""
        return self._totals.tau

    @property
    def n_alpha(self) -> list[float | None]:
        """The acceptance rate at each level of the draft, over the rounds of all the answers."""
        return self._totals.n_alpha

    @property
    def tokens_per_second(self) -> float | None:
        """The tokens of all the answers, divided by the time of their prefills and their rounds."""
        return self._totals.tokens_per_second

    @property
    def _totals(self) -> Totals:
        return pool(answer._totals for answer in self)

    def _repr_html_(self) -> str:
        is_lossy = any(answer.lossy for answer in self)
        heading = f"{len(self)} answers: {_describe_totals(self._totals, is_lossy)}"
        if len(self) > _MAX_SHOWN_ANSWERS:
            heading += f"; the first {_MAX_SHOWN_ANSWERS} are shown"
        shown_answers = [answer._repr_html_() for answer in self[:_MAX_SHOWN_ANSWERS]]
        return "<hr>".join([f"<b>{heading}</b>", *shown_answers])


def _describe_totals(totals: Totals, is_lossy: bool) -> str:
    description = (
        f"{totals.new_tokens} tokens, {totals.rounds} rounds, tau {number(totals.tau)}, "
        f"{number(totals.tokens_per_second, 1)} tokens/s"
    )
    return f"{description}, lossy" if is_lossy else description
