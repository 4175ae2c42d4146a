"""Run the engine over recorded turns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from eagle.builder.method import Method, build_rule
from eagle.core.policy import TreePolicy
from eagle.core.records import Generation, Request, StopReason
from eagle.core.sampling import Sampler
from eagle.engine.proposer import Speculation
from eagle.engine.stops import Stops
from eagle.errors import require
from eagle.evaluation.replay.recorded_logits import WatchedDrafter
from eagle.evaluation.replay.recorded_target import RecordedTarget
from eagle.evaluation.replay.recording import Features, Recording
from eagle.options import SamplingOptions, SamplingParams

_LEARNS = "a drafter that learns cannot be replayed; run `eagle eval`"


class Replayed(NamedTuple):
    generations: list[Generation]  # One for each turn. Their times mean nothing.
    approximate: bool


def check_rule(options: SamplingOptions, *others: SamplingParams) -> None:
    """`others` hold the sampling of single requests."""
    rule = build_rule(options)
    require(
        all(rule.is_exact(Sampler.of(each)) for each in (options, *others)),
        f"under --accept {options.accept} the text depends on the draft, so it cannot be "
        "replayed; use --accept exact, or run `eagle eval`",
    )


def check_method(method: Method) -> None:
    require(method.policy, "nothing drafts, so there are no rounds to replay; give a --drafter")
    require(not method.learns, _LEARNS)
    require(
        not (method.policy and method.policy.follows_timings),
        "--tree auto follows live timings, so it cannot be replayed; it is the default, so give "
        "a fixed tree, such as --tree chain, --tree static or --nodes 8",
    )


def features_for(methods: Sequence[Method], turns: Sequence[Recording]) -> Features:
    """Run the methods' common target over the turns, and keep all that their drafters read."""
    speculations = [cast(Speculation, method.speculation) for method in methods]
    taps = [tap for speculation in speculations for tap in speculation.taps]
    wants_keys_and_values = any(speculation.key_value_width for speculation in speculations)
    return Features(methods[0].models, turns, taps, wants_keys_and_values=wants_keys_and_values)


def replay_turns(
    method: Method, features: Features, *, traces: bool = False, policy: TreePolicy | None = None
) -> Replayed:
    """`policy` replaces the method's own."""
    turns, decoder = features.turns, method.models.decoder
    if not turns:
        return Replayed([], False)
    require(not method.learns, _LEARNS)
    check_rule(method.sampling, *(turn.request.sampling for turn in turns))
    live = cast(Speculation, method.speculation)
    drafters = {name: WatchedDrafter(each, decoder.logits) for name, each in live.drafters.items()}
    texts = [turn.text for turn in turns]
    target = RecordedTarget(
        texts, features.at(live.taps), features.keys_and_values, features.inputs, decoder.vocab_size
    )
    engine = method.new_engine(
        target=target,
        speculation=replace(live, drafters=drafters, policy=policy or live.policy),
        stops=Stops(method.models.stops.context_length),
        graphs=None,
        traces=traces,
    )
    generations = engine.generate(list(map(_until_its_end, turns)))
    for generation, (_, turn) in zip(generations, turns, strict=True):
        generation.stop_reason = cast(StopReason, turn.stop_reason)
        generation.reused_tokens = turn.reused_tokens or 0
        generation.log_probability = turn.log_probability
    return Replayed(generations, any(each.has_read_logits for each in drafters.values()))


def _until_its_end(recording: Recording) -> Request:
    """The limits stay, because they cut the last trees. The recorded length is the only stop."""
    request, length = recording.request, len(recording.turn.token_ids)
    sampling = replace(request.sampling, stop=(), stop_token_ids=())
    return Request.of(
        request.token_prompt, sampling, stop_when=lambda answer: len(answer.tokens) == length
    )
