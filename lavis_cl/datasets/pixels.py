"""An image of any mode as RGB, with no more than one further copy of it in memory.

A 16-bit grey image is scaled so that 65,535 is white. If no value exceeds 4,095, it is read as a 12-bit scan. For
other deep grey images, white is the first of 1 (for floats), 255, 4,095 and 65,535 that fits, or else the highest
value. That guess is made for each image, with a warning if the range is unusual. If brightness must be comparable
between images, convert them to 8 bits yourself.
"""

import logging
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from PIL import Image

_STRIP_PIXELS = 2**22
_FULL_12_BITS, _FULL_16_BITS = 4095, 65535
_SAMPLE_FORMAT, _UNSIGNED = 339, (1,)  # a TIFF tag, and its default
_GUESSED = "Some grey images have an unusual range of values, so the brightness of each is guessed from its own values."
_TWELVE_BITS = (
    "Some 16-bit grey images use no more than 12 bits, so they are read as 12-bit scans, with 4,095 as white."
)
logger = logging.getLogger(__name__)


def as_rgb(image: Image.Image) -> Image.Image:
    """With anything transparent on white. An image that is opaque RGB already is returned itself."""
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return _deep_grey_as_rgb(image)
    if image.has_transparency_data:
        return _by_strips(image, _on_white)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(strip: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """(top row, strip)."""
    rows = max(1, _STRIP_PIXELS // max(1, image.width))
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _by_strips(image: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    rgb = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        rgb.paste(convert(strip).convert("RGB"), (0, top))
    return rgb


def _deep_grey_as_rgb(image: Image.Image) -> Image.Image:
    """Pillow would clip these to 0..255, and not scale them."""
    # It also reads a TIFF's unsigned 32-bit numbers as signed ones.
    tags = getattr(image, "tag_v2", None)
    is_unsigned = image.mode == "I" and tags is not None and tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED

    def values(strip: Image.Image) -> np.ndarray:
        return (np.asarray(strip).view(np.uint32) if is_unsigned else np.asarray(strip)).astype(np.float64)

    low, high = np.inf, -np.inf
    for _, strip in _strips(image):
        grey = values(strip)
        grey = grey[np.isfinite(grey)]
        low, high = grey.min(initial=low), grey.max(initial=high)
    black, white = _grey_range(low, high, image.mode)

    def scaled(strip: Image.Image) -> Image.Image:
        grey = values(strip)
        levels = np.nan_to_num((grey - black) * (255 / (white - black)) + 1e-3)  # so that 16.99999 is 17
        if "transparency" in image.info:
            levels[grey == image.info["transparency"]] = 255
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))

    return _by_strips(image, scaled)


def _grey_range(low: float, high: float, mode: str) -> tuple[float, float]:
    """The values of black and white. A file does not state them, so the narrowest usual range that fits serves."""
    if mode.startswith("I;16"):  # no narrower range than a scanner's, so that a dark scan stays dark
        if high > _FULL_12_BITS:
            return 0, _FULL_16_BITS
        _warn(_TWELVE_BITS)
        return 0, _FULL_12_BITS
    is_float = mode == "F"
    usual = [1, 255, _FULL_12_BITS, _FULL_16_BITS] if is_float else [255, _FULL_12_BITS, _FULL_16_BITS]
    white = next((white for white in usual if low >= 0 and high <= white), None)
    if white != (1 if is_float else _FULL_16_BITS):
        _warn(_GUESSED)
    return (0, white) if white else (low, high if high > low else low + max(1, abs(low)))


@cache
def _warn(message: str) -> None:
    logger.warning("%s To choose their brightness yourself, save them with 8 bits.", message)
