import io

import pytest
from PIL import Image

from lavis_cl.datasets.images import decode_image
from lavis_cl.errors import UserError


def decoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return decode_image(file.getvalue(), "photo")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_taken_sideways_is_turned_upright(format):
    sideways, image = Image.Exif(), Image.new("RGB", (64, 32), "black")
    sideways[0x0112] = 6
    image.paste("white", (0, 0, 32, 32))
    upright = decoded(image, format, exif=sideways).convert("L")
    assert upright.size == (32, 64) and upright.getpixel((16, 8)) > 240 and upright.getpixel((16, 56)) < 15


@pytest.mark.parametrize(
    ("mode", "stored", "format", "seen"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "WEBP", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "GIF", (255, 255, 255)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("RGB", (0, 0, 250), "WEBP", (0, 0, 250)),
    ],
)
def test_colours_are_those_that_a_viewer_shows(mode, stored, format, seen):
    assert decoded(Image.new(mode, (8, 8), stored), format).getpixel((4, 4)) == pytest.approx(seen, abs=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_half_a_download_is_refused(kind):
    Image.effect_noise((64, 64), 50).convert("RGB").save(file := io.BytesIO(), kind)
    with pytest.raises(UserError, match="half"):
        decode_image(file.getvalue()[: file.tell() // 2], "half")
