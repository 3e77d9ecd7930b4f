"""What a shard holds beside a question: an image file, a detector's regions, or no bytes where there is no image."""

import io

import numpy as np
from PIL import Image, ImageDraw

from lavis_cl.datasets.images import decode_image
from lavis_cl.datasets.regions import MARK, Regions

_THUMBNAIL = 192  # pixels


def decode_input(data: bytes, name: str) -> Image.Image | Regions | None:
    if not data:
        return None
    return Regions.from_bytes(data) if data.startswith(MARK) else decode_image(data, name)


def thumbnail(data: bytes, name: str, side: int = _THUMBNAIL) -> bytes:
    """A small JPEG, for a page. Regions are drawn as their boxes."""
    found, file = decode_input(data, name), io.BytesIO()
    picture = found if isinstance(found, Image.Image) else Image.new("RGB", (_THUMBNAIL, _THUMBNAIL), "whitesmoke")
    if found is None:
        ImageDraw.Draw(picture).text((_THUMBNAIL // 2,) * 2, "no image", "grey", anchor="mm", font_size=20)
    for corners in found.relative_boxes.reshape(-1, 2, 2) if isinstance(found, Regions) else ():
        ImageDraw.Draw(picture).rectangle(
            (np.sort(corners, 0).ravel() * (_THUMBNAIL - 1)).tolist(), outline="steelblue"
        )
    picture.thumbnail((side, side))
    picture.save(file, "JPEG", quality=90, subsampling=0)
    return file.getvalue()
