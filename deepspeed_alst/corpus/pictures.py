"""This module opens an image file as a person would see it."""

import io
from typing import Any

import numpy as np

_NEARLY_WHITE = 0.9 * 255


def open_picture(data: bytes, as_stored: bool = False) -> Any:
    """Returns an upright RGB image from a file's bytes.

    With `as_stored`, transparency is dropped and pixels of more than 8 bits are clipped, as transformers does.
    """
    from PIL import Image, ImageOps
    from transformers.image_utils import load_image

    image: Any = Image.open(io.BytesIO(data))
    if as_stored:
        return load_image(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # These modes are grey, as 16-bit or 32-bit integers or as floats.
        image = Image.fromarray(_scaled_to_8_bits(np.asarray(image, np.float64), is_float=image.mode == "F"))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _background_for(image)), image)
    return image.convert("RGB")


def _background_for(image: Any) -> str:
    """Returns the colour to lay an RGBA image over. That is white, unless what shows would vanish on white."""
    grey, opacity = (np.asarray(band, np.float64) for band in image.convert("LA").split())
    is_nearly_white = (grey * opacity).sum() > _NEARLY_WHITE * opacity.sum()
    return "black" if is_nearly_white else "white"


def _scaled_to_8_bits(pixels: np.ndarray, is_float: bool) -> np.ndarray:
    """Scales 16-bit integers, or floats between 0 and 1, to 8 bits. The range widens if pixels lie outside it."""
    pixels = np.nan_to_num(pixels)
    darkest = min(pixels.min(), 0)
    lightest = max(pixels.max(), 1 if is_float else 65535)
    return np.rint((pixels - darkest) / (lightest - darkest) * 255).astype(np.uint8)
