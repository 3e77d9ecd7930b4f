"""A file's bytes as the picture that a person sees.

A photo is turned upright by its EXIF data, and anything transparent is shown on white. A truncated file is refused.
"""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from lavis_cl.datasets.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from lavis_cl.datasets.pixels import as_rgb
from lavis_cl.errors import UserError
from lavis_cl.extras import needing

Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)  # Pillow's own is lower
# One colour profile or text of a PNG may take all that Pillow allows its texts together, 64 MB, and not just 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_REPLACE = "download it again or save it anew as JPEG or PNG, or else take its questions out"
_SHRINK = "save a smaller copy in its place"
_ONE_HUGE_IMAGE = threading.Lock()  # each takes gigabytes to decode


def as_seen(image: Image.Image) -> Image.Image:
    """Upright RGB, with anything transparent on white."""
    upright = image.copy()
    _turn_upright(upright)
    return as_rgb(upright)


def _turn_upright(image: Image.Image) -> None:
    image.load()
    with suppress(SyntaxError, ValueError, struct.error):  # a viewer, too, ignores EXIF data that it cannot read
        image.getexif()
    # Pillow has kept the tags. It would write them back here after the turn, and fail on any tag of an odd type.
    image.info.pop("exif", None)
    image.info.pop("Raw profile type exif", None)
    ImageOps.exif_transpose(image, in_place=True)


def _open(data: bytes, name: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIC_BRANDS:
            raise
    with needing("heic", f"{name} is a HEIC photo. Save it as JPEG, or else reading it"):
        from pillow_heif import HeifImageFile
    return HeifImageFile(io.BytesIO(data))


def check_image_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"the image {path} is missing")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_IMAGE_BYTES // 10**6} MB; {_SHRINK}")


@contextmanager
def refusing_truncated() -> Iterator[None]:
    """LAVIS lets Pillow load truncated files, and half a photo would pass for a whole. The switch is global, so a
    caller that decodes in several threads enters this first."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def with_jpeg_end(data: bytes) -> bytes:
    """A truncated JPEG then decodes to the very pixels that Pillow's global switch would give."""
    return data + _JPEG_END if data.startswith(_JPEG_START) and not data.endswith(_JPEG_END) else data


def decode_image(data: bytes, name: str) -> Image.Image:
    """`as_seen`, without its copy."""
    try:
        with refusing_truncated():
            image = _open(data, name)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            with _ONE_HUGE_IMAGE if image.width * image.height > MAX_PIXELS // 10 else nullcontext():
                _turn_upright(image)
                return as_rgb(image)
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image file; {_REPLACE}") from None
    except Image.DecompressionBombError:
        raise UserError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; {_SHRINK}") from None
    except MemoryError:
        raise UserError(f"there is not enough memory to decode the image {name}; {_SHRINK}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise UserError(f"cannot decode the image {name}: {str(error).strip()}; {_REPLACE}") from None
