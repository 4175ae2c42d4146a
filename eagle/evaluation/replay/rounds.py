"""Run the engine over recorded turns, with a `RecordedTarget` in place of the model."""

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
from eagle.evaluation.replay.features import Features
from eagle.evaluation.replay.recorded_logits import WatchedDrafter
from eagle.evaluation.replay.recorded_target import RecordedTarget
from eagle.evaluation.replay.recording import Recording
from eagle.options import SamplingOptions, SamplingParams


class Replayed(NamedTuple):
    generations: list[Generation]
    """The replayed answer to each turn. Its rounds are valid, but its timings mean nothing."""
    approximate: bool
    """Whether a drafter read the target's logits, which a replay lacks at rejected nodes."""


def check_rule(options: SamplingOptions, per_request: Sequence[SamplingParams] = ()) -> None:
    """Refuse an acceptance rule under which the text would depend on the draft.

    Some rules are exact only at temperature 0. So the rule is also checked with `per_request`, the
    sampling options of the individual requests.
    """
    rule = build_rule(options)
    require(
        all(rule.is_exact(Sampler.of(sampling)) for sampling in (options, *per_request)),
        f"under --accept {options.accept} the text depends on the draft, so it cannot be "
        "replayed; use --accept exact, or run `eagle eval`",
    )


def check_method(method: Method) -> None:
    """Refuse a method that does not draft, that learns, or whose tree depends on timings."""
    require(method.policy, "nothing drafts, so there are no rounds to replay; give a --drafter")
    _require_no_learning(method)
    require(
        not (method.policy and method.policy.follows_timings),
        "--tree auto follows live timings, so it cannot be replayed; it is the default, so give "
        "a fixed tree, such as --tree chain, --tree static or --nodes 8",
    )


def features_for(methods: Sequence[Method], recordings: Sequence[Recording]) -> Features:
    """Run the target, which all the methods share, over the recorded turns.

    The result keeps whatever any of the methods' drafters reads: the hidden states at the layers in
    its `taps`, and perhaps the target's keys and values.
    """
    speculations = [cast(Speculation, method.speculation) for method in methods]
    taps = [tap for speculation in speculations for tap in speculation.taps]
    wants_keys_and_values = any(speculation.key_value_width > 0 for speculation in speculations)
    return Features(
        methods[0].models, recordings, taps, wants_keys_and_values=wants_keys_and_values
    )


def record_of_server_taps(method: Method) -> dict[str, list[int]]:
    """Return the option that records which layers a server's hidden states are taken to be from.

    A run then cannot be resumed under other --server-taps, which would mix wrong and right rounds.
    """
    host = method.models.host
    if host is None or method.speculation is None or not method.speculation.taps:
        return {}
    return {"server_taps": host.taps or sorted(set(method.speculation.taps))}


def replay_turns(
    method: Method, features: Features, *, traces: bool = False, policy: TreePolicy | None = None
) -> Replayed:
    """Replay all the turns of `features` as one batch, and return the rounds that `method` takes.

    With `traces`, each round's tree is kept. A `policy` replaces the method's own tree policy.
    """
    recordings = features.recordings
    if not recordings:
        return Replayed([], approximate=False)
    _require_no_learning(method)
    check_rule(method.sampling, [recording.request.sampling for recording in recordings])

    decoder = method.models.decoder
    speculation = cast(Speculation, method.speculation)
    require(
        not any(drafter.runs_target for drafter in speculation.drafters.values()),
        f"--drafter {method.drafter} runs the target on its cache, so it cannot be replayed; use "
        "`eagle eval`, or a sweep without --replay",
    )
    drafters = {
        name: WatchedDrafter(drafter, decoder.logits)
        for name, drafter in speculation.drafters.items()
    }
    target = RecordedTarget(
        texts=[recording.text for recording in recordings],
        features=features.at(speculation.taps),
        keys_and_values=features.keys_and_values,
        inputs=features.inputs,
        vocab_size=decoder.vocab_size,
    )
    engine = method.new_engine(
        target=target,
        speculation=replace(speculation, drafters=drafters, policy=policy or speculation.policy),
        stops=Stops(method.models.stops.context_length),
        graphs=None,
        traces=traces,
    )
    generations = engine.generate([_replay_request(recording) for recording in recordings])

    # A replay cannot work out these three fields. They do not depend on the drafter, so they are
    # copied from the recording.
    for generation, recording in zip(generations, recordings, strict=True):
        generation.stop_reason = cast(StopReason, recording.turn.stop_reason)
        generation.reused_tokens = recording.turn.reused_tokens or 0
        generation.log_probability = recording.turn.log_probability

    # A live run also gives a drafter the logits at rejected nodes, which a replay never computes.
    # So a drafter that reads logits might have drafted differently in a live run.
    approximate = any(drafter.has_read_logits for drafter in drafters.values())
    return Replayed(generations, approximate)


def _require_no_learning(method: Method) -> None:
    require(not method.learns, "a drafter that learns cannot be replayed; run `eagle eval`")


def _replay_request(recording: Recording) -> Request:
    """Return a turn's request, changed to stop exactly at the recorded answer's length.

    The request keeps its limits on length, such as `max_new_tokens`. The engine drafts smaller
    trees near a limit, and the replay must do the same.
    """
    request = recording.request
    recorded_length = len(recording.turn.token_ids)
    return Request.of(
        request.token_prompt,
        replace(request.sampling, stop=(), stop_token_ids=()),
        stop_when=lambda answer: len(answer.tokens) == recorded_length,
    )
