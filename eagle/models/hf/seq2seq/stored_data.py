"""Rebuild an encoder-decoder model's prompts from the data that `eagle distill` has stored."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle.errors import EagleError, import_extra, require
from eagle.models.hf.seq2seq.prompts import SpeechChat
from eagle.text.chat import Chat
from eagle.text.token_prompt import TokenPrompt


def prompt_as_decoded(prompt: TokenPrompt, stored_ids: list[int] | None) -> TokenPrompt:
    """Return `prompt` with the tokens from which a stored answer was really decoded.

    Whisper may detect the language only once its encoder has run. Until then the prompt holds a
    placeholder, so training needs either the decoder's `stored_ids` or --language.
    """
    assert prompt.inputs is not None
    if stored_ids:
        return TokenPrompt(stored_ids, replace(prompt.inputs, detects_language=False))
    require(not prompt.inputs.detects_language, "its language is not known; give --language")
    return prompt


def with_audio_of_format_2(chat: Chat) -> Chat:
    """Return a chat that reads recordings as the training runs of checkpoint format 2 did.

    Those runs read audio with libsndfile. The present reader may decode a recording to different
    samples, which would change the recording's hash.
    """
    if not isinstance(chat, SpeechChat):
        return chat
    earlier_chat = copy.copy(chat)
    earlier_chat.read_audio = _read_with_libsndfile
    return earlier_chat


def _read_with_libsndfile(path: Path, sampling_rate: int, max_seconds: float) -> Any:
    soundfile = import_extra("soundfile", "audio")
    soxr = import_extra("soxr", "audio")
    try:
        samples, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError:
        raise EagleError(f"{path} could not be read") from None
    require(0 < len(samples) <= max_seconds * file_rate, f"{path} was empty or too long")
    return soxr.resample(samples.mean(1), file_rate, sampling_rate)
