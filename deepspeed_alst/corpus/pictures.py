"""Opening an image file as a person would see it."""

import io
from typing import Any

import numpy as np

_LIGHT = 0.9 * 255


def open_picture(data: bytes, as_stored: bool = False) -> Any:
    """Returns an upright RGB image. With `as_stored`, transparency is dropped and deep pixels are clipped."""
    from PIL import Image, ImageOps
    from transformers.image_utils import load_image

    image: Any = Image.open(io.BytesIO(data))
    if as_stored:
        return load_image(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_in_eight_bits(np.asarray(image, np.float64), image.mode))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        grey, opacity = (np.asarray(band, np.float64) for band in image.convert("LA").split())
        is_light = (grey * opacity).sum() > _LIGHT * opacity.sum()  # White ink would vanish on white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)
    return image.convert("RGB")


def _in_eight_bits(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Integers have 16 bits and floats lie between 0 and 1, unless the pixels show otherwise."""
    pixels = np.nan_to_num(pixels)
    darkest, lightest = min(pixels.min(), 0), max(pixels.max(), 1 if mode == "F" else 65535)
    return np.rint((pixels - darkest) / (lightest - darkest) * 255).astype(np.uint8)
