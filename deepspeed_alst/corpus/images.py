"""The images of chats: finding them in a row, and what the model's processor makes of them."""

import functools
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoProcessor
from w3lib.url import parse_data_uri

from deepspeed_alst.corpus.messages import IMAGE, SOURCES, Message
from deepspeed_alst.corpus.template import OTHER_TEMPLATE
from deepspeed_alst.corpus.tokens import Passage

_TAG = "<image>"  # how LLaVA's and LLaMA-Factory's data place the images of a column


class Image(NamedTuple):
    """A file's bytes, and the `text` that stands for it in a prompt, which has so many placeholder `tokens`."""

    data: bytes
    text: str
    tokens: int


def take_sources(messages: Sequence[Message], column: Sequence[Any] | None) -> list[Any]:
    """Where each `IMAGE` mark's image is, in order. Marks are added for those of a `column` that no part stands for.

    For a model that takes no images, `column` is None.
    """
    if column is None and any(SOURCES in each for each in messages):
        raise ValueError("a message has a part of the type image, and this model takes only text. Remove it")
    column = column or ()
    if column and not any(SOURCES in each for each in messages):
        prompts = [each for each in messages if each["role"] != "assistant" and "content" in each]
        if not any(_TAG in each["content"] for each in prompts):
            first = next((each for each in prompts if each["role"] == "user"), prompts[0])
            first["content"] = _TAG * len(column) + first["content"]
        for message in prompts:
            message[SOURCES] = [None] * message["content"].count(_TAG)
            message["content"] = message["content"].replace(_TAG, IMAGE)
    if any(each.get(SOURCES) for each in messages if each["role"] == "assistant"):
        raise ValueError("an answer holds an image, and a model answers only in text. Move it to a user's message")
    sources, rest = [source for each in messages for source in each.pop(SOURCES, ())], iter(column)
    if (places := sum(source is None for source in sources)) != len(column):
        raise ValueError(f"the messages have {places} places for an image, but the row lists {len(column)} images")
    return [next(rest) if source is None else source for source in sources]


class Images:
    """`placeholder` is the id of the token that takes an image's features."""

    def __init__(self, model: str, placeholder: int, trust_remote_code: bool) -> None:
        self.placeholder, self._fault = placeholder, ""
        self._places_matter: bool | None = None
        try:
            self.processor: Any = AutoProcessor.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError, ImportError) as error:  # Text needs none.
            self.processor, self._fault = None, f" ({' '.join(str(error).split()).split('. ')[0]})"

    @functools.cached_property
    def adds_special_tokens(self) -> bool:
        """To a rendered chat, which a processor may do and a tokenizer never does."""
        if not (getattr(self.processor, "image_token", None) and self.processor.chat_template):
            return False
        return len(self.processor(text=["a"])["input_ids"][0]) > len(self.processor.tokenizer.tokenize("a"))

    def read(self, sources: Sequence[Any], folder: Path) -> list[Image]:
        """Those of one chat. A relative path starts at `folder`."""
        images = [self._read_alone(source, folder) for source in sources]
        if len(images) < 2:
            return images
        if self._places_matter is None:  # Some processors number a chat's images, or size them by their count.
            self._places_matter = self._as_one_sample([images[0].data] * 2) != [images[0]] * 2
        together = self._as_one_sample([each.data for each in images]) if self._places_matter else images
        if [each.tokens for each in together] != [each.tokens for each in images]:
            raise ValueError("this model sizes an image by how many its chat has. Give each row one image")
        return together

    def expanded(self, passage: Passage, prompt: Sequence[Message], images: Sequence[Image]) -> Passage:
        """With each image's text for the token that the template wrote. `prompt` is that of its last answer."""
        mark = self.processor.image_token
        first, *pieces = passage.text.split(mark)
        if len(pieces) != (count := sum(each.get("content", "").count(IMAGE) for each in prompt)):
            raise ValueError(
                f"the prompt shows {len(pieces)} images, and not its {count}. Change the row, {OTHER_TEMPLATE}"
            )
        growth = np.cumsum([0, *(len(each.text) - len(mark) for each in images)])
        text = first + "".join(image.text + piece for image, piece in zip(images, pieces, strict=False))
        replies = [(at + int(growth[passage.text.count(mark, 0, at)]), reply) for at, reply in passage.replies]
        return replace(passage, text=text, replies=replies)

    def spans(self, ids: np.ndarray, images: Sequence[Image]) -> list[tuple[int, int]]:
        """From the first placeholder of each image in `ids` to after its last. Later images may be missing."""
        places, edges = np.flatnonzero(ids == self.placeholder), np.cumsum([0, *(each.tokens for each in images)])
        if len(places) not in edges:
            raise ValueError("the text spells the model's image token. Remove it, or drop --parse-special-tokens")
        ends = edges[1:][edges[1:] <= len(places)]
        return [(int(places[start]), int(places[end - 1]) + 1) for start, end in zip(edges, ends, strict=False)]

    def inputs(self, files: Sequence[bytes], ids: Tensor) -> dict[str, Any]:
        """What the model takes beside `ids`, which hold these images."""
        # Each as a sample of its own, since a row holds several chats.
        found = self._process([[each] for each in files])
        found = {key: value for key, value in found.items() if key not in ("input_ids", "attention_mask")}
        return found | {
            key: (ids == self.placeholder).to(torch.long) for key in found if key.endswith("token_type_ids")
        }

    def _read_alone(self, source: Any, folder: Path) -> Image:
        if not getattr(self.processor, "image_token", None):
            raise ValueError(f"the row has an image, but --model has no processor that loads{self._fault}")
        data, name = _bytes_of(source, folder)
        try:
            return self._as_one_sample([data])[0]
        except Exception as error:  # Each image format has errors of its own.
            reason = "its format is unknown" if "cannot identify" in str(error) else str(error).rstrip(".")
            raise ValueError(f"{name} cannot be read as an image ({reason})") from None

    def _as_one_sample(self, files: Sequence[bytes]) -> list[Image]:
        places = self._process([files], return_text_replacement_offsets=True)["text_replacement_offsets"][0]
        texts = [each["replacement"] for each in places]
        counts = [ids.count(self.placeholder) for ids in self.processor.tokenizer(texts)["input_ids"]]
        return [Image(*each) for each in zip(files, texts, counts, strict=True)]

    def _process(self, samples: Sequence[Sequence[bytes]], **options: Any) -> Mapping[str, Any]:
        from PIL import Image as Pillow
        from transformers.image_utils import load_image

        # Upright, and in RGB.
        images = [[load_image(Pillow.open(io.BytesIO(data))) for data in files] for files in samples]
        texts = [" ".join([self.processor.image_token] * len(files)) for files in samples]
        return self.processor(text=texts, images=images, padding=True, return_tensors="pt", **options)


def _bytes_of(source: Any, folder: Path) -> tuple[bytes, str]:
    """And its name, for an error."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, bytes):
        return source, "an image in the row"
    if not isinstance(source, str):
        raise ValueError(f"an image must be a path, a data: URL or bytes, not {type(source).__name__}")
    if source.startswith("data:"):
        return parse_data_uri(source).data, "an image in the row"
    if source.startswith(("http://", "https://")):
        raise ValueError(f"the image {source} is on the web, where it may change. Download it, and give its path")
    path = folder / source.removeprefix("file://")
    try:
        return path.read_bytes(), str(path)
    except OSError as error:
        raise ValueError(
            f"the image {path} cannot be read ({error.strerror}). Paths start at the data's folder"
        ) from None
