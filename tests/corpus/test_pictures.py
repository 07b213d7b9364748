"""A picture reaches the model as a person would see it."""

import io

import numpy as np
import pytest
from PIL import Image

from deepspeed_alst.corpus.pictures import open_picture

INK = np.eye(8, dtype=np.uint8) * 255


def opened(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return np.asarray(open_picture(file.getvalue()))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("colour", [0, 255])
def test_ink_on_a_transparent_ground_stands_out(mode, colour):
    image = Image.merge("LA", [Image.new("L", (8, 8), colour), Image.fromarray(INK)])
    image = image.convert("RGBA").quantize(2) if mode == "P" else image.convert(mode)
    assert np.array_equal(opened(image), np.stack([INK if colour else 255 - INK] * 3, -1))


@pytest.mark.parametrize(
    ("pixels", "kind"),
    [
        (np.arange(256, dtype=np.uint16) * 257, "PNG"),
        (np.arange(256, dtype=np.int32) * 257, "TIFF"),
        (np.arange(256, dtype=np.float32) / 255, "TIFF"),
        (np.arange(256, dtype=np.float32) * 9 - 70, "TIFF"),
    ],
)
def test_a_deep_grey_ramp_stays_a_ramp(pixels, kind):
    assert opened(Image.fromarray(pixels[None]), kind)[0, :, 0].tolist() == list(range(256))


def test_a_turned_photo_is_upright():
    image = Image.new("RGB", (4, 2))
    tags = Image.Exif()
    tags[0x0112] = 6  # the orientation
    assert opened(image, "JPEG", exif=tags).shape == (4, 2, 3)
