"""This module loads the bytes of an image or a video that a row names."""

import base64
import binascii
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from deepspeed_alst.corpus.messages import MediaSource
from deepspeed_alst.corpus.tags import WITH_ARTICLE


class MediaFile(NamedTuple):
    """A `MediaFile` holds the undecoded bytes of an image or a video."""

    modality: str
    data: bytes


def load_media_file(source: MediaSource, folder: Path) -> tuple[MediaFile, str]:
    """Returns the file, and a name for it to use in errors. A relative path starts at `folder`."""
    modality, location = source
    if isinstance(location, Mapping):  # Image columns of `datasets` and the parts of chat APIs are dicts.
        location = location.get("bytes") or location.get("path") or location.get("url")
    if isinstance(location, str) and location.startswith("data:"):
        location = _decode_data_url(location)
    if isinstance(location, bytes):
        return MediaFile(modality, location), f"{WITH_ARTICLE[modality]} in the row"
    if not isinstance(location, str):
        raise ValueError(
            f"{WITH_ARTICLE[modality]} must be a path, a data: URL or bytes, not {type(location).__name__}"
        )
    if location.startswith(("http://", "https://")):
        raise ValueError(
            f"the {modality} {location} is on the web, where it may change. Download it, and give its path"
        )

    path = folder / location.removeprefix("file://")
    try:
        return MediaFile(modality, path.read_bytes()), str(path)
    except OSError as error:
        raise ValueError(
            f"the {modality} {path} cannot be read ({error.strerror}). Paths start at the data's folder"
        ) from None


def _decode_data_url(url: str) -> bytes:
    """Returns the content of a `data:` URL. As in a browser, base64 may have white space and lack its padding.

    `urllib.request.urlopen` would refuse missing padding, and would drop invalid characters in silence.
    """
    header, _, content = unquote_to_bytes(url).partition(b",")
    if not header.endswith(b";base64"):
        return content
    digits = b"".join(content.split()).rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise ValueError("invalid data URI") from None
