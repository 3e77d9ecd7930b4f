import io
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lavis_cl.datasets.images import as_seen, decode_image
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


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        ((RAMP * 257).astype("<u2"), "PNG"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 257).astype("int32"), "PPM"),
        ((RAMP * 257).astype("int32"), "TIFF"),
        (np.ceil(RAMP * 4095 / 255).astype("int32"), "TIFF"),
        ((RAMP * 8 - 1000).astype("int32"), "TIFF"),
        ((RAMP * 2**23).astype("int32"), "TIFF"),
        ((RAMP / 255).astype("float32"), "TIFF"),
        (RAMP.astype("float32"), "TIFF"),
        (np.where(RAMP, RAMP / 255, np.nan).astype("float32"), "TIFF"),
    ],
)
def test_a_deep_grey_ramp_stays_a_ramp(values, format):
    assert np.array_equal(decoded(Image.fromarray(values), format), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("brightest", [255, 4095, 4096])
def test_a_dark_16_bit_image_keeps_the_brightness_that_it_states(brightest):
    values = np.array([[0, 200, brightest]], "<u2")
    assert np.array_equal(decoded(Image.fromarray(values), "PNG").convert("L"), values // 257)


def test_unsigned_32_bit_grey_does_not_wrap_around():
    Image.fromarray((RAMP * 0x01010101).astype("uint32").view("int32")).save(file := io.BytesIO(), "TIFF")
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))
    assert np.array_equal(decode_image(file.getvalue().replace(signed, unsigned), "scan").convert("L"), RAMP)


def test_a_large_transparent_image_is_the_same_as_if_done_in_one_piece():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2100, 2100, 4), "uint8"))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert as_seen(image).tobytes() == whole.tobytes()


MEASURE = """
import sys
from lavis_cl.datasets.images import decode_image

def kilobytes(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])

data = open(sys.argv[1], "rb").read()
before = kilobytes("VmRSS")
decode_image(data, "large")
print(kilobytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_decoding_holds_two_copies_of_an_image_and_no_more(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGBA", (8000, 8000)).save(tmp_path / "large.png", exif=sideways, compress_level=1)
    grown = int(subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "large.png"]).split()[-1])
    assert grown * 1024 < 2.7 * 8000 * 8000 * 4


def test_lack_of_memory_is_an_error_that_says_what_to_do(monkeypatch):
    def refuse(*_, **__):
        raise MemoryError

    monkeypatch.setattr("PIL.ImageOps.exif_transpose", refuse)
    with pytest.raises(UserError, match=r"not enough memory.*photo; save a smaller copy"):
        decoded(Image.new("RGB", (8, 8)), "PNG")


def test_an_unreadable_image_says_what_to_do():
    with pytest.raises(UserError, match="download it again"):
        decode_image(b"<html>", "photo")
