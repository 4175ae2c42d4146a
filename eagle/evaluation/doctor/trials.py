"""Measure a head's tau on a few answers, under one change of the options at a time.

The questions are answered once with plain decoding. Every trial is then a replay, which works out
the head's rounds from the finished answers without decoding again. A change to the head leaves the
text as it is, so such trials share the same answers and features. A change to the prompt needs new
answers. The head's taps are the target's layers whose hidden states it reads.
"""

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
from eagle.errors import EagleError, ServerError, require
from eagle.evaluation.answers.turns import turn_of
from eagle.evaluation.doctor.options import DoctorOptions
from eagle.evaluation.doctor.suspects import Change
from eagle.evaluation.questions.reader import read_questions
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.options import for_a_servers_text
from eagle.evaluation.replay.recording import Recording
from eagle.evaluation.replay.rounds import features_for, replay_turns
from eagle.evaluation.run.answering import turn_seed
from eagle.evaluation.run.options import system_message
from eagle.models.answer_reading import answer_text
from eagle.models.hosted.answers import check_sampling
from eagle.models.loaded import Models
from eagle.models.opening import open_target
from eagle.models.outer import is_outer
from eagle.options import DraftOptions, flag, json_object, template_variables
from eagle.text.chat import Chat
from eagle.text.chat_templates import given_template
from eagle.text.token_prompt import TokenPrompt

_DEFAULT_CHAIN_LEVELS = 4
_BATCH_SIZE = 16
_MIN_ANSWERS = 3
# The features of every layer are kept for every token, so memory limits the texts' total length.
_MAX_TOKENS = 2**14
_PROMPT_OPTIONS = {"chat_template", "system_prompt", "chat_template_kwargs"}


class Trial(NamedTuple):
    """The result of replaying the answers under one change."""

    answers: list[Generation]
    flags: list[str]
    """The command-line flags that apply the change."""

    @property
    def tau(self) -> float:
        rounds = sum(len(answer.rounds) for answer in self.answers)
        round_tokens = sum(len(answer.tokens) - 1 for answer in self.answers)
        return round_tokens / max(rounds, 1)


class Trials:
    """Runs trials on one head. The constructor runs `original`, the trial without any change."""

    def __init__(self, models: Models, options: DoctorOptions) -> None:
        require(not options.draft.drafter_path, "the doctor examines a head, not a draft model")
        self._models = models
        self._options = options
        self._sampling = replace(options.sampling, accept="exact")  # A replay needs this rule.
        draft = options.draft
        if models.is_hosted:
            draft = for_a_servers_text(draft, self._sampling)
        self._method = self._replayable_method(draft)
        if models.is_hosted:
            check_sampling(self._method.sampling, self._method.processors)

        (loader,) = self._method.loaders
        assert isinstance(loader, HeadLoader)
        assert self._method.policy is not None
        self.head = loader.head
        self.levels = self._method.policy.levels or 1
        self.taps = tuple(self.head.config.taps_in(models.target.shape))

        # Some stored configs are ambiguous. `head.reading` holds the config values that loading
        # chose to settle the ambiguity, and every trial starts from them. Each trial passes its
        # taps as a separate option, so their entry is dropped here. That entry is found by its
        # value, because its key depends on the kind of head.
        chosen_values = {
            key: value for key, value in self.head.reading.items() if value != list(self.taps)
        }
        self._head_config = chosen_values | json_object(options.draft.head_config, "head_config")

        self._questions = read_questions(options.questions)
        self._num_turns_by_question = self._choose_turns()
        no_change: Change = {}
        self._tried_prompts = [self._first_turn_prompts(no_change)]
        recordings = self._record_answers(no_change)
        self.longest_text = max(len(recording.text) for recording in recordings)

        self._features = Features(models, recordings, self._layers_to_keep())
        replayed = replay_turns(self._method, self._features, traces=True)
        self.original = Trial(replayed.generations, flags=[])

    def run(self, change: Change) -> Trial | None:
        """Try one change. Return None if it is impossible here, or repeats an earlier trial."""
        logger = logging.getLogger("eagle")
        previous_level = logger.level
        logger.setLevel(logging.ERROR)  # Each trial would repeat the warnings of the first.
        try:
            if change.keys() & _PROMPT_OPTIONS:
                return self._try_other_prompts(change)
            return self._try_other_head(change)
        except ServerError:
            raise
        except EagleError:
            return None
        finally:
            logger.setLevel(previous_level)

    def _layers_to_keep(self) -> Sequence[int]:
        """Return every layer that can be had, if the head has taps that a trial may change."""
        host = self._models.host
        if not self.taps:
            return ()
        if host is None:
            return range(self._models.target.shape.layers)
        return [*self.taps, *(host.taps or ())]

    def _try_other_head(self, change: Change) -> Trial:
        """Replay the original answers with a change to the head's config, taps or window."""
        head_config = json.dumps(self._head_config | change.get("head_config", {}))
        draft = replace(
            self._method.draft,
            head_config=head_config,
            taps=change.get("taps", self.taps),
            head_window=change.get("head_window", self._method.draft.head_window),
        )
        method = Method(self._models, draft, self._sampling)

        # If loading settled an ambiguous config (`head.reading`), the flags spell out that choice
        # too. A run with these flags then repeats this trial exactly.
        flags = []
        if "taps" in change or (self.head.reading and self.taps):
            flags += ["--taps", *map(str, draft.taps)]
        if "head_config" in change or self.head.reading:
            flags += ["--head-config", head_config]
        if "head_window" in change:
            flags += ["--head-window", str(change["head_window"])]
        return Trial(replay_turns(method, self._features).generations, flags)

    def _try_other_prompts(self, change: Change) -> Trial | None:
        """Answer the questions again with changed prompts, unless those have been tried already."""
        prompts = self._first_turn_prompts(change)
        if prompts in self._tried_prompts:
            return None
        self._tried_prompts.append(prompts)

        features = features_for([self._method], self._record_answers(change))
        flags = []
        for name, value in change.items():
            flags += [flag(name), value]
        return Trial(replay_turns(self._method, features).generations, flags)

    def _replayable_method(self, draft: DraftOptions) -> Method:
        """Return the user's method with the head as its only drafter, and with a fixed tree."""
        drafters = set(draft.drafter.split("+")) - {"lookup"}
        require(len(drafters) == 1 and drafters != {"none"}, "the doctor examines one head")
        draft = replace(draft, drafter=drafters.pop().replace("auto", "head"))
        method = Method(self._models, draft, self._sampling)
        require(
            isinstance(method.loaders[0], HeadLoader) and method.policy,
            f"the doctor examines a head, and --drafter {draft.drafter} has none that drafts here",
        )
        if method.policy and not method.policy.follows_timings:
            return method

        # The automatic tree cannot be replayed, so a chain takes its place. The chain keeps the
        # tree's --head-window, which limits how much context the head reads.
        chain = replace(
            draft,
            tree="chain",
            levels=min(_DEFAULT_CHAIN_LEVELS, method.loaders[0].levels),
            total_token=None,  # The user may have asked for the automatic tree with -1 here.
            head_window=method.window.max_tokens if method.window else None,
        )
        return Method(self._models, chain, self._sampling)

    def _choose_turns(self) -> dict[int, int]:
        """Choose the turns to answer. Return {question index: number of its turns to answer}.

        The questions are spread evenly over the set. All their first turns are taken before any
        second turn, until there are `--answers` turns or `_MAX_TOKENS` tokens.
        """
        questions = self._questions
        max_answers = self._options.answers
        num_chosen = min(max_answers, len(questions))
        chosen = [step * len(questions) // num_chosen for step in range(num_chosen)]

        num_turns: dict[int, int] = {}
        num_tokens = 0
        for turn in range(max(len(question.turns) for question in questions)):
            for index in chosen:
                if turn >= len(questions[index].turns):
                    continue
                num_tokens += self._max_text_length(index, turn)
                num_answers = sum(num_turns.values())
                has_room = num_tokens <= _MAX_TOKENS or num_answers < _MIN_ANSWERS
                if num_answers < max_answers and has_room:
                    num_turns[index] = turn + 1

        require(
            sum(num_turns.values()) >= _MIN_ANSWERS,
            "the doctor needs three answers; give more questions",
        )
        return num_turns

    def _max_text_length(self, question_index: int, turn: int) -> int:
        """Return a turn's length in tokens, if its answer and all earlier ones reach the limit."""
        script = self._questions[question_index].script
        history_without_answers = script.history([""] * turn)
        prompt = self._models.target.chat.prompt(history_without_answers, script.variables)
        return len(prompt) + (turn + 1) * self._sampling.max_new_tokens

    def _chat(self, change: Change) -> Chat:
        if "chat_template" not in change:
            return self._models.target.chat
        template = given_template(Path(change["chat_template"]))
        only = is_outer if self._models.is_hosted else None
        return open_target(self._models.options, template, only=only).chat

    def _prompt(
        self, chat: Chat, change: Change, question_index: int, earlier_answers: Sequence[str]
    ) -> TokenPrompt:
        system = system_message(change.get("system_prompt", self._options.system_prompt))
        script = self._questions[question_index].script.with_system(system)
        variables = script.variables | template_variables(change.get("chat_template_kwargs"))
        return chat.prompt(script.history(earlier_answers), variables)

    def _first_turn_prompts(self, change: Change) -> list[TokenPrompt]:
        """Return the prompt of each chosen question's first turn under a change."""
        chat = self._chat(change)
        return [
            self._prompt(chat, change, index, earlier_answers=[])
            for index in self._num_turns_by_question
        ]

    def _record_answers(self, change: Change) -> list[Recording]:
        """Answer the chosen turns with plain decoding, under a change to the prompts."""
        chat = self._chat(change)
        plain = Method(self._models, DraftOptions(drafter="none"), self._sampling)
        answers: dict[int, list[Generation]] = {index: [] for index in self._num_turns_by_question}

        def converse(index: int) -> Asker:
            question_id = self._questions[index].question_id
            for turn in range(self._num_turns_by_question[index]):
                earlier_answers = [answer_text(chat, answer).strip() for answer in answers[index]]
                prompt = self._prompt(chat, change, index, earlier_answers)
                seed = turn_seed(plain.sampling.seed, question_id, choice=0, turn=turn)
                answer = yield plain.request(prompt, f"question {question_id}", seed=seed)
                answers[index].append(answer)

        conversations = (converse(index) for index in answers)
        if self._models.server_writer:
            self._models.server_writer.run_conversations(conversations)
        else:
            for _ in run_conversations(plain.new_engine(_BATCH_SIZE), conversations, _BATCH_SIZE):
                pass
        return [
            Recording(answer.request, turn_of(answer, levels=0))
            for question_answers in answers.values()
            for answer in question_answers
        ]
