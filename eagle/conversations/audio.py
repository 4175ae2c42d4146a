"""Read a recording of speech as the samples that a model takes. This needs the `audio` extra."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eagle.errors import EagleError, import_extra, require

# This is the key of a recording's path, both in a data set's record and in `Script.variables`.
AUDIO = "audio"
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm")

# FFmpeg may open only these containers. It can also read playlists, which would make it open other
# files or the network.
_FFMPEG_OPTIONS = {"format_whitelist": "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,caf,au"}
_CODEC_PADDING_SECONDS = 0.05  # A lossy codec may add this much silence at the end.
# Samples normally lie between -1 and 1. A sample beyond this limit means that the file is damaged.
_MAX_AMPLITUDE = 1e6
# Two channels whose correlation is below this would cancel each other when they are averaged.
_INVERTED_CORRELATION = -0.5


class _Recording(NamedTuple):
    samples: Any  # The array is [samples, channels]. It is cut off after `max_seconds`.
    rate: int
    sample_count: int  # This counts all the samples in the file, before any are cut off.


def read_audio(path: Path, rate: int, max_seconds: float) -> Any:
    """Return a recording as one channel of float32 samples, at `rate` samples a second.

    A recording that is longer than `max_seconds` is refused, not cut.
    """
    require(path.is_file(), f"cannot read {path}: no such file")
    allowed_seconds = max_seconds + _CODEC_PADDING_SECONDS
    recording = _decode(path, allowed_seconds)

    require(recording.sample_count, f"{path} is empty: it holds no sound")
    seconds = recording.sample_count / recording.rate
    require(
        recording.sample_count <= allowed_seconds * recording.rate,
        f"{path} lasts {seconds:.1f} seconds, but the model reads {max_seconds} seconds "
        "at most; split it",
    )
    peak = abs(recording.samples).max()
    require(peak < _MAX_AMPLITUDE, f"{path} is damaged: its samples are not finite")

    soxr = import_extra("soxr", "audio")
    return soxr.resample(_mix_channels(recording.samples), recording.rate, rate)


def _decode(path: Path, max_seconds: float) -> _Recording:
    """Decode a file, and keep the samples of its first `max_seconds`.

    The whole file is decoded to count its samples, because a header may lack or misstate the count.
    """
    av = import_extra("av", "audio")
    chunks = []
    rate = 0
    sample_count = 0
    try:
        with path.open("rb") as raw, av.open(raw, "r", options=_FFMPEG_OPTIONS) as container:
            to_float32 = av.AudioResampler("flt")
            for frame in container.decode(audio=0):
                rate = frame.sample_rate
                sample_count += frame.samples
                if sample_count > max_seconds * rate:
                    continue
                for converted in to_float32.resample(frame):
                    chunks.append(converted.to_ndarray().reshape(converted.samples, -1))
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise EagleError(
            f"{path} is empty or damaged, or is not WAV, FLAC, MP3, OGG, M4A or WebM"
        ) from None

    samples = np.concatenate(chunks) if chunks else None
    return _Recording(samples, rate, sample_count)


def _mix_channels(samples: Any) -> Any:
    """Average the channels of `samples` [samples, channels] into one.

    A channel that was recorded with the opposite polarity would cancel the others. So any channel
    that correlates negatively with the loudest one is negated first.
    """
    energies = np.square(samples, dtype=float).sum(0)
    loudest = int(energies.argmax())

    # A channel's correlation with the loudest is dot_products / norm_products. The test multiplies
    # instead of dividing, because a silent channel would give 0 / 0.
    dot_products = samples[:, loudest] @ samples
    norm_products = np.sqrt(energies * energies[loudest])
    is_inverted = dot_products < _INVERTED_CORRELATION * norm_products
    return np.where(is_inverted, -samples, samples).mean(1)
