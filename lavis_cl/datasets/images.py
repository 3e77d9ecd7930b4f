"""Where a benchmark's images come from, and a file's bytes as the picture that a person sees."""

import io
from pathlib import Path
from typing import Protocol
from unittest.mock import patch

from PIL import Image, ImageFile, ImageOps

from lavis_cl.datasets.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from lavis_cl.errors import UserError

Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)  # Pillow's own is lower


def as_seen(image: Image.Image) -> Image.Image:
    """Upright RGB, with anything transparent on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip these to white
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_image_file(path: Path, advice: str = "") -> None:
    if not path.is_file():
        raise UserError(f"the image {path} is missing{advice}")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_IMAGE_BYTES // 10**6} MB")


@patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False)  # LAVIS turns it on, and half a photo would pass for a whole
def decode_image(data: bytes, name: str) -> Image.Image:
    try:
        header = Image.open(io.BytesIO(data))
        if header.width * header.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return as_seen(header)
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image file") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"cannot decode the image {name}: {error}") from None


class ImageSource(Protocol):
    def read(self, name: str) -> bytes:
        """The bytes of a sound image file."""

    def stamp(self, name: str) -> str:
        """Something cheap that changes when the image does. Raises `UserError` if there is no such image."""


class ImageFolder:
    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        self.first_use: dict[str, str] = {}  # image -> file and line, where a reader knows them
        self._key = key

    def read(self, name: str) -> bytes:
        """Decodes the image too, so that a bad one is found before training."""
        data = (self.folder / name).read_bytes()
        try:
            decode_image(data, str(self.folder / name))
        except UserError as error:
            raise self._error(name, str(error)) from None
        return data

    def stamp(self, name: str) -> str:
        path = self.folder / name
        try:
            check_image_file(path, f"; {self._key} names the image folder")
        except UserError as error:
            raise self._error(name, str(error)) from None
        status = path.stat()
        return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"

    def _error(self, name: str, message: str) -> UserError:
        return UserError(f"{self.first_use[name]}: {message}" if name in self.first_use else message)
