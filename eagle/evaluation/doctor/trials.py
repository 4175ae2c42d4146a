"""Measure a head on a few answers, under one change of the options."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from eagle.builder.method import Method
from eagle.core.records import Generation
from eagle.drafters.head import HeadLoader
from eagle.engine.conversations import Asker, run_conversations
from eagle.errors import EagleError, require
from eagle.evaluation.answers.turns import turn_of
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.evaluation.doctor.suspects import Change
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.replay.recording import Features, Recording
from eagle.evaluation.replay.rounds import features_for, replay_turns
from eagle.evaluation.run.answering import turn_seed
from eagle.evaluation.run.options import system_message
from eagle.models.answer_reading import answer_text
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.options import DraftOptions, flag, json_object, template_variables
from eagle.text.chat import Chat
from eagle.text.chat_templates import given_template
from eagle.text.token_prompt import TokenPrompt

_CHAIN, _ROWS = 4, 16
_MOST_TOKENS = 2**14  # Every layer's features of these are kept. Three answers are always taken.
_OF_THE_PROMPT = {"chat_template", "system_prompt", "chat_template_kwargs"}


class Trial(NamedTuple):
    answers: list[Generation]
    flags: list[str]

    @property
    def tau(self) -> float:
        rounds = sum(len(each.rounds) for each in self.answers)
        return sum(len(each.tokens) - 1 for each in self.answers) / max(rounds, 1)


class Trials:
    def __init__(self, models: Models, options: DoctorOptions) -> None:
        self._models, self._options = models, options
        self._sampling = replace(options.sampling, accept="exact")
        require(not options.draft.drafter_path, "the doctor examines a head, not a draft model")
        self._method = self._first_method(options.draft)
        (loader,) = self._method.loaders
        assert isinstance(loader, HeadLoader)
        self.head, self.levels = loader.head, self._method.policy and self._method.policy.levels
        self.taps = tuple(self.head.config.taps_in(models.target.shape))
        # Every trial starts from the reading of the config that the first one had.
        reading = {k: v for k, v in self.head.reading.items() if v != list(self.taps)}
        self._config = reading | json_object(options.draft.head_config, "head_config")
        self._turns = self._fitting(options)
        self._tried = [self._prompts({})]
        recordings = self._answer({})
        layers = range(models.target.shape.layers) if self.taps else ()
        self._features = Features(models, recordings, layers)
        self.longest = max(len(each.text) for each in recordings)
        self.first = Trial(replay_turns(self._method, self._features, traces=True).generations, [])

    def run(self, change: Change) -> Trial | None:
        """Return None if the change is impossible here, or gives prompts that were tried."""
        log = logging.getLogger("eagle")
        level = log.level
        log.setLevel(logging.ERROR)  # Each trial would repeat the first one's warnings.
        try:
            return (
                self._with_other_text(change)
                if change.keys() & _OF_THE_PROMPT
                else self._on_same_text(change)
            )
        except EagleError:
            return None
        finally:
            log.setLevel(level)

    def _on_same_text(self, change: Change) -> Trial:
        config, taps = json.dumps(self._config | change.get("head_config", {})), change.get("taps")
        draft = replace(self._method.draft, head_config=config, taps=taps or self.taps)
        window = change.get("head_window")
        draft = replace(draft, head_window=window or draft.head_window)
        method = Method(self._models, draft, self._sampling)
        names_taps = taps or (self.head.reading and self.taps)
        flags = ["--taps", *map(str, draft.taps)] if names_taps else []
        flags += ["--head-config", config] if "head_config" in change or self.head.reading else []
        flags += ["--head-window", str(window)] if window else []
        return Trial(replay_turns(method, self._features).generations, flags)

    def _with_other_text(self, change: Change) -> Trial | None:
        if (prompts := self._prompts(change)) in self._tried:
            return None
        self._tried.append(prompts)
        features = features_for([self._method], self._answer(change))
        flags = [part for name, value in change.items() for part in (flag(name), value)]
        return Trial(replay_turns(self._method, features).generations, flags)

    def _first_method(self, draft: DraftOptions) -> Method:
        names = set(draft.drafter.split("+")) - {"lookup"}
        require(len(names) == 1 and names != {"none"}, "the doctor examines one head")
        draft = replace(draft, drafter=names.pop().replace("auto", "head"))
        method = Method(self._models, draft, self._sampling)
        require(
            isinstance(method.loaders[0], HeadLoader) and method.policy,
            f"the doctor examines a head, and --drafter {draft.drafter} has none that drafts here",
        )
        if method.policy and not method.policy.follows_timings:
            return method
        chain: Change = {"tree": "chain", "levels": min(_CHAIN, method.loaders[0].levels)}
        chain["head_window"] = method.window and method.window.most
        return Method(self._models, replace(draft, total_token=None, **chain), self._sampling)

    def _fitting(self, options: DoctorOptions) -> dict[int, int]:
        """Return how many turns of which questions are answered. They are spread over the set."""
        self._questions = questions = read_questions(options.questions)
        chat, turns, tokens = self._models.target.chat, dict[int, int](), 0
        count = min(options.answers, len(questions))
        spread = [number * len(questions) // count for number in range(count)]
        for turn in range(max(len(each.turns) for each in questions)):
            for number in (n for n in spread if turn < len(questions[n].turns)):
                script, total = questions[number].script, sum(turns.values())
                tokens += len(chat.prompt(script.history([""] * turn), script.variables))
                tokens += (turn + 1) * self._sampling.max_new_tokens
                if total < options.answers and (tokens <= _MOST_TOKENS or total < 3):
                    turns[number] = turn + 1
        require(sum(turns.values()) > 2, "the doctor needs three answers; give more questions")
        return turns

    def _chat(self, change: Change) -> Chat:
        if "chat_template" not in change:
            return self._models.target.chat
        return open_target(self._models.options, given_template(Path(change["chat_template"]))).chat

    def _prompt(self, chat: Chat, change: Change, number: int, texts: Sequence[str]) -> TokenPrompt:
        system = system_message(change.get("system_prompt", self._options.system_prompt))
        script = self._questions[number].script.with_system(system)
        variables = script.variables | template_variables(change.get("chat_template_kwargs"))
        return chat.prompt(script.history(texts), variables)

    def _prompts(self, change: Change) -> list[TokenPrompt]:
        chat = self._chat(change)
        return [self._prompt(chat, change, number, []) for number in self._turns]

    def _answer(self, change: Change) -> list[Recording]:
        chat, plain = self._chat(change), Method(self._models, DraftOptions("none"), self._sampling)
        answers = {number: list[Generation]() for number in self._turns}

        def converse(number: int) -> Asker:
            name, own = self._questions[number].question_id, answers[number]
            for turn in range(self._turns[number]):
                texts = [answer_text(chat, each).strip() for each in own]
                prompt, seed = (
                    self._prompt(chat, change, number, texts),
                    turn_seed(plain.sampling.seed, name, 0, turn),
                )
                own.append((yield plain.request(prompt, f"question {name}", seed=seed)))

        for _ in run_conversations(plain.new_engine(_ROWS), map(converse, answers), _ROWS):
            pass
        return [
            Recording(each.request, turn_of(each, 0)) for own in answers.values() for each in own
        ]
