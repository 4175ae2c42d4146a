"""Get a hosted target's features from its server, and check that they are really that target's."""

import logging
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from torch import Tensor

from eagle.errors import EagleError, ServerError, require
from eagle.models.decoder import LoadedDecoder
from eagle.models.hosted.checks import (
    MIN_AGREEMENT,
    Sketch,
    count_best_tokens,
    count_unlikely_tokens,
    sketch_of,
    sketches_agree,
)
from eagle.models.hosted.target import HostedTarget
from eagle.remote.vllm import TAPS_SETTING, VllmServer, tolerance_for
from eagle.utils.progress import stage

PARALLEL_REQUESTS = 16
_PROBE_TEXT = "The river rose in March, and the old bridge was closed."
_PROBE_TEXT_TOKENS = 6
_PROBE_PREFIXES = 8  # The server's greedy token is compared after this many prefixes of the probe.
# An answer is checked at this many of its tokens, and not at all if it has fewer than the minimum.
_CHECKED_TOKENS = 32
_MIN_CHECKED_TOKENS = 4
# True sampling gives more unlikely tokens than this in fewer than one of 100 million answers.
_MAX_UNLIKELY_TOKENS = 4

_log = logging.getLogger(__name__)


class Host:
    """The server of a `HostedTarget`. Creating it contacts the server, and checks its model."""

    def __init__(self, target: HostedTarget, decoder: LoadedDecoder, dtype: torch.dtype) -> None:
        """`decoder` holds the target's output layer. Features are returned in `dtype`."""
        options = target.host_options
        self._target = target
        self._decoder = decoder
        self._dtype = dtype
        self._output_bias = target.output_bias()
        self._assumed_taps: list[int] | None = None
        self.server = VllmServer(options, options.feature_dir)

        with stage(f"contacting {self.server.url}"):
            probe = _probe_tokens(target)
            states = self.server.probe(probe, "the probe").states
            self._require_our_model(probe, states)
            if not options.server_model:  # With this option, the user vouches for the model.
                self._require_our_name()
            self._num_inner_taps = states.shape[1] - 1
            self.taps = self._find_taps(options.server_taps)
            """The inner layers whose inputs the server returns, or None if they are not known."""
        self.sketch = sketch_of(states)
        self.record = {
            "server_model": self.server.model,
            "server_dtype": str(states.dtype).removeprefix("torch."),
        }
        """What an answer file's options say about a server that wrote its text."""
        self._tolerance = tolerance_for(states)

    def gives(self, taps: Sequence[int]) -> bool:
        """Say whether `features` can return the inputs of these layers."""
        known_taps = self._assumed_taps if self.taps is None else self.taps
        if known_taps is None:
            return len(set(taps)) in (0, self._num_inner_taps)
        return set(taps) <= set(known_taps)

    def features(
        self, texts: Sequence[Sequence[int]], taps: Sequence[int], *, is_trial: bool = False
    ) -> list[Tensor]:
        """Return each text's features [tokens, width]: the inputs of `taps`, then the last state.

        If the server's taps are not known, they are taken to be `taps` from now on, unless this
        `is_trial`.
        """
        served_taps = self._served_taps_for(taps, is_trial=is_trial)
        blocks = [*(served_taps.index(tap) for tap in taps), -1]

        def fetch(text: Sequence[int]) -> Tensor:
            states = self.server.read(text, "a text").states[:, blocks]
            return self._target.features_of(states).to(self._decoder.device, self._dtype)

        # A ThreadPool has daemon threads, so a stalled server cannot keep a stopped run alive.
        with ThreadPool(PARALLEL_REQUESTS) as pool:
            features = pool.map(fetch, texts, chunksize=1)
        # The server may have restarted between two requests, without any of them failing.
        self.server.require_unchanged()
        return features

    def require_own_answer(
        self, answer: Sequence[int], features: Tensor, temperature: float
    ) -> None:
        """Refuse an answer that the model which gave its text's features would not have written."""
        if len(answer) < _MIN_CHECKED_TOKENS:
            return
        places = torch.linspace(0, len(answer) - 1, _CHECKED_TOKENS).long().unique().tolist()
        logits = self._logits(features[-len(answer) :][places])
        tokens = [answer[place] for place in places]
        if temperature > 0:
            num_unlikely = count_unlikely_tokens(logits, tokens, temperature)
            require(
                num_unlikely <= _MAX_UNLIKELY_TOKENS,
                f"a sampled answer does not fit the hidden states of {self.server.url}: "
                f"{num_unlikely} of {len(places)} checked tokens are nearly impossible at "
                f"temperature {temperature}. vLLM's CPU build samples wrongly in this way; see "
                "docs/how-to/large-targets.md",
                ServerError,
            )
            return

        num_best = count_best_tokens(logits, tokens)
        require(
            num_best >= MIN_AGREEMENT * len(places),
            f"a greedy answer does not fit the hidden states of {self.server.url}: they give only "
            f"{num_best} of {len(places)} checked tokens, so another model or other sampling "
            "wrote it",
            ServerError,
        )

    def require_model_of(self, file: Path, sketch: Sketch | None, *, with_taps: bool) -> None:
        """Refuse a server whose model is not the one that gave the `sketch` in an answer file.

        With `with_taps`, its taps must be the same too.
        """
        if not sketch:
            return
        require(
            sketches_agree(sketch[-1:], self.sketch[-1:], self._tolerance),
            f"{self.server.url} runs another model than the one that {file} was made with",
            ServerError,
        )
        require(
            not with_taps or sketches_agree(sketch, self.sketch, self._tolerance),
            f"{self.server.url} has other taps than the ones that {file} was begun with",
            ServerError,
        )

    def _logits(self, features: Tensor) -> Tensor:
        logits = self._decoder.logits(features.to(self._decoder.device, self._dtype)).float().cpu()
        return logits if self._output_bias is None else logits + self._output_bias

    def _require_our_model(self, probe: list[int], states: Tensor) -> None:
        """Check that our final norm and output layer turn the last tap into the server's tokens."""
        target = self._target
        cause = (
            f"{self.server.url} does not run {target.name}, or the last of its {TAPS_SETTING} is "
            f"not {target.shape.layers}"
        )
        require(states.shape[2] == target.hidden_size, cause, ServerError)

        lengths = range(len(probe), 0, -1)[:_PROBE_PREFIXES]
        replies = [self.server.read(probe[:length], "the probe") for length in lengths]
        tokens = [reply.greedy_token for reply in replies if reply.greedy_token is not None]
        require(len(tokens) == len(replies), f"{self.server.url} gives no token_ids", ServerError)
        last_states = torch.cat([reply.states[-1:] for reply in replies])
        num_best = count_best_tokens(self._logits(target.features_of(last_states)), tokens)
        require(
            num_best >= MIN_AGREEMENT * len(tokens),
            f"{cause}: our output layer gives only {num_best} of its {len(tokens)} greedy tokens",
            ServerError,
        )

    def _require_our_name(self) -> None:
        """Check that the server loaded a model whose path ends as our target's does.

        Only names can tell a model from its quantized forms, which have the same output layer.
        """
        target = self._target
        our_paths = (Path(target.name), target.files.folder, target.files.folder.resolve())
        source = self.server.source
        require(
            _last_part(source) in map(_last_part, our_paths),
            f"{self.server.url} runs {source}, but --base-model-path is {target.name}. Their "
            "layers cannot be compared from here, so name the server's model there. If the two "
            f"are the same, add --server-model {self.server.model}",
        )

    def _find_taps(self, given: Sequence[int]) -> list[int] | None:
        """Return the server's inner taps, from its config, from the user or from their count."""
        last_layer = self._target.shape.layers
        require(
            all(0 <= tap <= last_layer for tap in given),
            f"--server-taps must lie between 0 and {last_layer}, the target's number of layers",
        )
        given_taps = sorted(set(given) - {last_layer}) if given else None
        stated = self.server.stated_taps()
        taps = given_taps if stated is None else sorted(set(stated) - {last_layer})
        require(
            given_taps in (None, taps),
            f"{self.server.url} has the taps {stated}, and not those of --server-taps",
        )
        if taps is None and self._num_inner_taps in (0, last_layer):
            return list(range(self._num_inner_taps))
        require(
            taps is None or len(taps) == self._num_inner_taps,
            f"{self.server.url} returns {self._num_inner_taps + 1} states for a token, which does "
            f"not fit the taps {taps} followed by the last state, {last_layer}",
        )
        return taps

    def _served_taps_for(self, taps: Sequence[int], *, is_trial: bool) -> list[int]:
        wanted = sorted(set(taps))
        if not self.gives(wanted):
            raise self._missing_taps(wanted)
        if self.taps is not None:
            return self.taps
        if wanted and not is_trial and self._assumed_taps is None:
            self._assumed_taps = wanted
            _log.warning(
                "%s does not state its taps, so they are taken to be %s; any others would lower "
                "tau. Check its %s, and confirm them with --server-taps",
                self.server.url,
                [*wanted, self._target.shape.layers],
                TAPS_SETTING,
            )
        return self._assumed_taps or wanted

    def _missing_taps(self, wanted: list[int]) -> EagleError:
        needed = [*wanted, self._target.shape.layers]
        fix = f"serve {self._target.name} with {TAPS_SETTING} {needed}"
        if self.taps is None:
            return EagleError(
                f"{self.server.url} returns {self._num_inner_taps + 1} states for a token, and "
                f"does not say which; name its layers with --server-taps, or {fix}"
            )
        return EagleError(f"{self.server.url} has only the inner taps {self.taps}; {fix}")


def _last_part(path: str | Path) -> str:
    """Return the last part of a path or a Hub id, in lower case and without any `@revision`."""
    return Path(path).name.partition("@")[0].lower()


def _probe_tokens(target: HostedTarget) -> list[int]:
    """Return a short fixed text, which ends in unrelated tokens from the vocabulary's first half.

    Answer files hold a sketch of its states, so it must never change.
    """
    start = target.chat.encode(_PROBE_TEXT)[:_PROBE_TEXT_TOKENS]
    stride = max(1, target.vocab_size // (2 * _PROBE_PREFIXES + 2))
    return [*start, *(stride * number for number in range(1, _PROBE_PREFIXES + 1))]
