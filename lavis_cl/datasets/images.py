"""An image file's bytes as the picture that a person sees."""

import io

from PIL import Image, ImageOps

from lavis_cl.errors import UserError


def decode_image(data: bytes, name: str) -> Image.Image:
    """Upright RGB, with anything transparent on white."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} is not an image file") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot decode the image {name}: {error}") from None
