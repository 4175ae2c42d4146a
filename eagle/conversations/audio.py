"""Read speech. This needs the `audio` extra."""

from pathlib import Path
from typing import Any

from eagle.errors import EagleError, import_extra, require

AUDIO = "audio"  # The key of a recording's path, in a record and among a script's variables.
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")


def read_audio(path: Path, rate: int, most_seconds: float) -> Any:
    """Return one channel of float32 samples at `rate`. A longer recording is refused, not cut."""
    soundfile, soxr = (import_extra(name, "audio") for name in ("soundfile", "soxr"))
    require(path.is_file(), f"cannot read {path}: no such file")
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            own_rate, stated = file.samplerate, file.frames
            samples = file.read(int(most_seconds * own_rate) + 1, "float32", always_2d=True)
    except soundfile.SoundFileError:
        raise EagleError(f"{path} is empty or damaged, or is not WAV, FLAC, MP3 or OGG") from None
    require(len(samples), f"{path} is empty: it holds no sound")
    require(
        len(samples) <= most_seconds * own_rate,
        f"{path} lasts {stated / own_rate:.1f} seconds, but the model hears {most_seconds} seconds "
        "at most; split it",
    )
    require(abs(samples).max() < 1e6, f"{path} is damaged: its samples are not finite")
    return soxr.resample(samples.mean(1), own_rate, rate)
