"""Read an image as the pixels that a person sees, however it was saved.

An image's *source* is an absolute path, a `data:` URL or a PIL image. Nothing is ever fetched from
the network. A file's size and its number of pixels are checked before it is decoded.
"""

import base64
import binascii
import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from eagle.errors import BadImage, require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 64 * 1024**2
MAX_IMAGE_PIXELS = 210_000_000  # The largest cameras in phones have 200 million.
MAX_IMAGES = 64  # One conversation may hold this many images.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")

# Pillow may open only these formats. For some others, such as EPS, it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# An image with more pixels than this is halved first. Every model reads far fewer, and its
# processor would make several copies of them all.
_MAX_UNREDUCED_PIXELS = 2**26
_SIXTEEN_BITS_PER_EIGHT = 257  # This is 65,535 / 255.
_THUMBNAIL_SIZE = (480, 360)


@dataclass(frozen=True)
class ImageSource:
    """Where one image comes from."""

    location: Any
    """An absolute path, a `data:` URL or a PIL image."""
    name: str
    """What an error calls the image."""
    recorded_digest: str | None = None
    """The `digest` that the image had earlier, as when a file of answers to it was written."""

    @classmethod
    def of(cls, part: Mapping[str, Any], number: int = 1) -> Self:
        """Return the source of a message's image part, which is a conversation's n-th image."""
        location = part["image"]
        name = location if is_path(location) else f"image {number}"
        return cls(location, name, part.get("sha256"))

    def digest(self) -> str:
        """Return a hash of the image's file, without decoding it. A changed file is refused."""
        if isinstance(self.location, str):
            return hashlib.sha256(self._file_bytes()).hexdigest()
        pixels = self.pixels()
        return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()

    def pinned(self) -> Self:
        """Return a source that will always give the pixels that this one gives now, or an error."""
        source = self
        if not isinstance(self.location, str):
            source = replace(self, location=self.pixels())  # The caller may draw on the original.
        return replace(source, recorded_digest=source.digest())

    def geometry(self) -> tuple[int, ...]:
        """Return the stored width, height and EXIF orientation, which fix the size of `pixels`."""
        from PIL import ExifTags

        with self._opened() as image:
            return *image.size, image.getexif().get(ExifTags.Base.Orientation, 1)

    def pixels(self) -> "Image":
        """Return the image upright and in 8-bit RGB, with white behind any transparent parts."""
        from PIL import ImageOps

        with self._opened() as image:
            if image.width * image.height > _MAX_UNREDUCED_PIXELS:
                if image is self.location:
                    image = image.copy()  # The caller's own image must not change.
                # A JPEG is then decoded at the smaller size, which also saves most of the memory.
                image.thumbnail((image.width // 2, image.height // 2), reducing_gap=1)
            return _as_rgb(ImageOps.exif_transpose(image), self.name)

    def as_data_url(self) -> str:
        """Return the image's file as a `data:` URL, for a request to a server."""
        with self._opened() as image:
            media_type = "image/jpeg" if image.format == "MPO" else image.get_format_mimetype()
        return data_url(self._file_bytes(), media_type)

    def thumbnail_url(self) -> str:
        """Return a small JPEG of the image as a `data:` URL, for a page."""
        image = self.pixels()
        image.thumbnail(_THUMBNAIL_SIZE)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85)
        return data_url(file.getvalue(), "image/jpeg")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Read and check the image's header. An error while it is decoded will name the image."""
        from PIL import Image, UnidentifiedImageError

        # Pillow's own limit is below what a phone can make, and it cannot be set for one call.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
        too_large = f"{self.name} has over {MAX_IMAGE_PIXELS:,} pixels; scale it down"
        try:
            image = self.location
            if isinstance(image, str):
                image = Image.open(io.BytesIO(self._file_bytes()), formats=_FORMATS)
            require(image.width * image.height <= MAX_IMAGE_PIXELS, too_large, BadImage)
            # A phone's MPO file is a photograph with further pictures, such as a map of its depth.
            require(
                image.format == "MPO" or not getattr(image, "is_animated", False),
                f"{self.name} has several frames or pages, but videos are not supported; save the "
                "one that you need as an image",
                BadImage,
            )
            yield image
        except BadImage:
            raise
        except Image.DecompressionBombError:
            raise BadImage(too_large) from None
        except UnidentifiedImageError:
            raise BadImage(
                f"{self.name} is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image. Videos are "
                "not supported, and a HEIC photograph must be converted first"
            ) from None
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            raise BadImage(f"{self.name} is damaged: {error}") from None

    def _file_bytes(self) -> bytes:
        file = self._unchecked_bytes()
        if self.recorded_digest:
            is_unchanged = hashlib.sha256(file).hexdigest() == self.recorded_digest
            require(is_unchanged, f"{self.name} has changed since it was first read", BadImage)
        return file

    def _unchecked_bytes(self) -> bytes:
        too_large = f"{self.name} is over the limit of {MAX_IMAGE_BYTES // 1024**2} MiB"
        if is_path(self.location):
            path = Path(self.location)
            try:
                require(path.is_file(), f"cannot read the image {path}: no such file", BadImage)
                require(path.stat().st_size <= MAX_IMAGE_BYTES, too_large, BadImage)
                return path.read_bytes()
            except OSError as error:
                raise BadImage(f"cannot read the image {path}: {error.strerror}") from None

        header, _, payload = self.location.partition(",")
        require(header.endswith(";base64"), f"the URL of {self.name} is not in base64", BadImage)
        require(len(payload) * 3 // 4 <= MAX_IMAGE_BYTES, too_large, BadImage)
        try:
            return base64.b64decode(payload)
        except (binascii.Error, ValueError):
            raise BadImage(f"the base64 in the URL of {self.name} is damaged") from None


def is_path(location: object) -> bool:
    """Say whether an image's location is a path, and not a `data:` URL or a PIL image."""
    return isinstance(location, str) and not location.startswith("data:")


def data_url(file: bytes, media_type: str = "image/*") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _as_rgb(image: "Image", name: str) -> "Image":
    from PIL import Image

    require(
        image.mode != "F",
        f"{name} holds floating-point pixels; save it with 8 or 16 bits",
        BadImage,
    )
    # Pillow's own conversion of 16-bit grey would turn all but the darkest pixels white.
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / _SIXTEEN_BITS_PER_EIGHT + 0.5)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
