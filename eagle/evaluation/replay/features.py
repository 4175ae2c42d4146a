"""Run the target once over recorded prompts and answers, and keep all that a drafter may read."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from statistics import median

import torch
from torch import Tensor

from eagle.core.records import Request
from eagle.core.target import EncodedInputs, encoded_inputs_of, prefill_text
from eagle.errors import require
from eagle.evaluation.replay.recording import Recording
from eagle.models.hosted.answers import changes_logits
from eagle.models.hosted.host import Host
from eagle.models.loaded import Models


class Features:
    """The target's features (its hidden states) at the tokens of some recorded turns.

    The constructor runs the target, or asks its server. `taps` lists the target's layers whose
    inputs are kept. Several drafters can share the same features, as long as `taps` includes every
    layer that any of them reads.
    """

    @torch.inference_mode()
    def __init__(
        self,
        models: Models,
        recordings: Sequence[Recording],
        taps: Iterable[int],
        *,
        wants_keys_and_values: bool = False,
    ) -> None:
        self.recordings = recordings
        self._taps = sorted(set(taps))
        self._features: list[Tensor] = []
        self.inputs: list[EncodedInputs] = []
        """Each turn's encoded audio or source text. It is empty if the target reads only tokens."""
        self.keys_and_values: list[Tensor] = []
        """The target's attention keys and values for each turn, if they are wanted."""

        if models.host:
            require(
                not wants_keys_and_values,
                "this drafter reads the target's keys and values, which a --server does not give",
            )
            self._fetch(models, models.host)
        else:
            self._compute(models, wants_keys_and_values)

    def _fetch(self, models: Models, host: Host) -> None:
        require(
            not any(request.images for request, _ in self.recordings),
            "a --server cannot be sent images; replay this file with the target loaded here",
        )
        texts = [recording.text[:-1] for recording in self.recordings]
        self._features = host.features(texts, self._taps)
        for (request, turn), features in zip(self.recordings, self._features, strict=True):
            sampling = request.sampling
            processors = models.processors(getattr(sampling, "generation_config", "auto"))
            if not changes_logits(sampling, processors):
                host.require_own_answer(turn.token_ids, features, sampling.temperature)

    def _compute(self, models: Models, wants_keys_and_values: bool) -> None:
        decoder = models.decoder
        for request, turn in self.recordings:
            with models.lock:
                # This list has one item if the request has audio or a source text, and else none.
                inputs = encoded_inputs_of(decoder, request.token_prompt)
                # Encoding the inputs may change the prompt. For example, Whisper fills in the
                # language that it detects in the audio.
                prompt = inputs[0].prompt.tokens if inputs else request.prompt
                text = torch.tensor(prompt + turn.token_ids[:-1])
                output = prefill_text(
                    decoder,
                    text,
                    inputs,
                    self._taps,
                    images=request.images,
                    wants_keys_and_values=wants_keys_and_values,
                )
            self._features.append(output.features[0])
            self.inputs += inputs
            if output.keys_and_values is not None:
                self.keys_and_values.append(output.keys_and_values[0])

    def at(self, taps: Sequence[int]) -> list[Tensor]:
        """Return each turn's features [tokens - 1, width], for only the layers in `taps`.

        As in the output of a forward pass, the last hidden state follows those layers.
        """
        if list(taps) == self._taps:
            return self._features
        require(set(taps) <= set(self._taps), f"only the layers {self._taps} have been kept")

        # A token's features are equally wide blocks, concatenated: one for each layer in
        # `self._taps`, and then one for the last hidden state.
        num_blocks = len(self._taps) + 1
        blocks = [self._taps.index(tap) for tap in taps] + [num_blocks - 1]
        return [
            features.unflatten(1, (num_blocks, -1))[:, blocks].flatten(1)
            for features in self._features
        ]

    def typical_requests(self, count: int) -> list[Request]:
        """Return the `count` requests whose prompts are nearest to the median length.

        If there are fewer turns than that, the requests repeat.
        """
        requests = [recording.request for recording in self.recordings]
        median_length = median(len(request.prompt) for request in requests)
        requests.sort(key=lambda request: abs(len(request.prompt) - median_length))
        return list(islice(cycle(requests), count))
