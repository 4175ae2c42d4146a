"""Read an image as the pixels that a person sees, however it was saved.

An image's *source* is an absolute path, a `data:` URL or a PIL image. Nothing is ever fetched from
the network. A file's size and its number of pixels are checked before it is decoded.
"""

import base64
import binascii
import hashlib
import io
import struct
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
IMAGE_SUFFIXES: tuple[str, ...] = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
)
# HEIC cannot be read. It is listed so that a folder's HEIC files are refused, and not overlooked.
IMAGE_SUFFIXES += (".avif", ".heic", ".heif")

# Pillow may open only these formats. For some others, such as EPS, it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# An image with more pixels than this is first scaled to half its width and height. Every model
# reads far fewer, and its processor would make several copies of them all.
_MAX_UNREDUCED_PIXELS = 2**26
_SIXTEEN_BITS_PER_EIGHT = 257  # This is 65,535 / 255.
_THUMBNAIL_SIZE = (480, 360)
# For each EXIF orientation, this names the operation of Pillow's that turns the image upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# Pillow's readers raise any of these errors for a damaged file.
_DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, struct.error)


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

    def geometry(self) -> tuple[object, ...]:
        """Return what fixes the size of `pixels`, without decoding the image.

        The format is a part of it, because Pillow gives the size of a TIFF file after turning it.
        """
        with self._opened() as image:
            return image.format, image.size, _turn_of(image)

    def pixels(self) -> "Image":
        """Return the image upright and in 8-bit RGB, with white behind any transparent parts."""
        from PIL.Image import Transpose

        with self._opened() as image:
            width, height = image.size
            is_huge = width * height > _MAX_UNREDUCED_PIXELS
            if is_huge and image is not self.location:  # The caller's own image must not change.
                image.draft("RGB", (width // 2, height // 2))  # This decodes a JPEG at half size.
            rgb = _as_rgb(image, self.name)
            if is_huge and rgb.size == (width, height):
                rgb = rgb.reduce(2)

            # Pillow's `exif_transpose` also rewrites the EXIF data, and fails on a mistyped tag.
            if turn := _turn_of(image):
                rgb = rgb.transpose(Transpose[turn])
            rgb.info.clear()  # Nothing must turn the result a second time.
            return rgb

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
            is_one_picture = image.format == "MPO" or not getattr(image, "is_animated", False)
            require(
                is_one_picture or image is self.location,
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
                f"{self.name} is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image. If it is a "
                "HEIC photograph, convert it first. Videos are not supported"
            ) from None
        except AssertionError:  # This is how Pillow reports a file that is no longer open.
            raise BadImage(f"{self.name} was closed before its pixels were loaded") from None
        except _DAMAGE as error:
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
                require(not path.is_dir(), f"the image {path} is a folder", BadImage)
                require(path.is_file(), f"cannot read the image {path}: no such file", BadImage)
                require(path.stat().st_size <= MAX_IMAGE_BYTES, too_large, BadImage)
                return path.read_bytes()
            except OSError as error:
                raise BadImage(f"cannot read the image {path}: {error.strerror}") from None

        header, _, payload = self.location.partition(",")
        require(header.endswith(";base64"), f"the URL of {self.name} is not in base64", BadImage)
        require(len(payload) * 3 // 4 <= MAX_IMAGE_BYTES, too_large, BadImage)
        try:
            return base64.b64decode("".join(payload.split()), validate=True)
        except (binascii.Error, ValueError):
            raise BadImage(f"the base64 in the URL of {self.name} is damaged") from None


def is_path(location: object) -> bool:
    """Say whether an image's location is a path, and not a `data:` URL or a PIL image."""
    return isinstance(location, str) and not location.startswith("data:")


def data_url(file: bytes, media_type: str = "image/*") -> str:
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _turn_of(image: "Image") -> str | None:
    """Return the name of the turn that an image needs. Unreadable EXIF data asks for none."""
    from PIL import ExifTags

    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None


def _as_rgb(image: "Image", name: str) -> "Image":
    from PIL import Image

    require(
        image.mode not in ("I", "F"),
        f"{name} has 32-bit pixels, whose range is not known; save it with 8 or 16 bits",
        BadImage,
    )
    # Pillow's own conversion of 16-bit grey would turn all but the darkest pixels white.
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / _SIXTEEN_BITS_PER_EIGHT + 0.5)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
