"""Read speech. This needs the `audio` extra."""

from pathlib import Path
from typing import Any

import numpy as np

from eagle.errors import EagleError, import_extra, require

AUDIO = "audio"  # The key of a recording's path, in a record and among a script's variables.
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm")
# FFmpeg also reads playlists, which would make it open other files or the network.
_CONTAINERS = {"format_whitelist": "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,caf,au"}
_PADDING = 0.05  # A lossy codec may add this many seconds of silence at the end.
_OPPOSITE = -0.5  # Two channels whose correlation is under this would cancel each other.


def read_audio(path: Path, rate: int, most_seconds: float) -> Any:
    """Return one channel of float32 samples at `rate`. A longer recording is refused, not cut."""
    require(path.is_file(), f"cannot read {path}: no such file")
    samples, own_rate, count = _decoded(path, most_seconds + _PADDING)
    require(count, f"{path} is empty: it holds no sound")
    require(
        count <= (most_seconds + _PADDING) * own_rate,
        f"{path} lasts {count / own_rate:.1f} seconds, but the model reads {most_seconds} seconds "
        "at most; split it",
    )
    require(abs(samples).max() < 1e6, f"{path} is damaged: its samples are not finite")
    return import_extra("soxr", "audio").resample(_mixed(samples), own_rate, rate)


def _decoded(path: Path, most_seconds: float) -> tuple[Any, int, int]:
    """Return the first samples [n, channels], their rate, and how many there are in all.

    The count comes from decoding the whole file, because a header may lack it or misstate it.
    """
    av, parts, rate, count = import_extra("av", "audio"), [], 0, 0
    try:
        with path.open("rb") as raw, av.open(raw, "r", options=_CONTAINERS) as container:
            as_floats = av.AudioResampler("flt")
            for frame in container.decode(audio=0):
                rate, count = frame.sample_rate, count + frame.samples
                for each in as_floats.resample(frame) if count <= most_seconds * rate else ():
                    parts.append(each.to_ndarray().reshape(each.samples, -1))
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise EagleError(
            f"{path} is empty or damaged, or is not WAV, FLAC, MP3, OGG, M4A or WebM"
        ) from None
    return np.concatenate(parts) if parts else None, rate, count


def _mixed(samples: Any) -> Any:
    """Average the channels. One that is wired against the loudest is turned over first."""
    energy = np.square(samples, dtype=float).sum(0)
    loudest = int(energy.argmax())
    is_opposite = samples[:, loudest] @ samples < _OPPOSITE * np.sqrt(energy * energy[loudest])
    return np.where(is_opposite, -samples, samples).mean(1)
