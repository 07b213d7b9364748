"""The images and videos of chats, and what the model's processor makes of them."""

import bisect
import difflib
import functools
import itertools
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoProcessor
from w3lib.url import parse_data_uri

from deepspeed_alst.corpus.messages import MARKS, Message
from deepspeed_alst.corpus.pictures import open_picture
from deepspeed_alst.corpus.tags import IN_WORDS
from deepspeed_alst.corpus.template import OTHER_TEMPLATE
from deepspeed_alst.corpus.tokens import Passage

MODALITIES = tuple(MARKS)  # Caches store a modality as its index here.


class MediaFile(NamedTuple):
    modality: str
    data: bytes

    @property
    def in_words(self) -> str:
        return IN_WORDS[self.modality]


class Image(NamedTuple):
    """An image or a video. Its `text` takes the place of a `mark` in a prompt, and has so many placeholder `tokens`."""

    file: MediaFile
    mark: str
    text: str
    tokens: int


class Images:
    """`placeholders` has the id of the token that takes the features of each modality. `options` go to the processor.

    With `as_stored`, pictures are opened as they were for runs that began before format 5.
    """

    def __init__(
        self,
        model: str,
        placeholders: Mapping[str, int],
        trust_remote_code: bool,
        options: Mapping[str, Any],
        as_stored: bool,
    ) -> None:
        self.placeholders, self.options, self._as_stored, self._fault = placeholders, options, as_stored, ""
        self._places_matter: dict[str, bool] = {}
        try:
            self.processor: Any = AutoProcessor.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError, ImportError) as error:  # Text needs none.
            self.processor, self._fault = None, f" ({' '.join(str(error).split()).split('. ')[0]})"
        if options:
            self._check_options()

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, list(self.placeholders.values()))

    @functools.cached_property
    def adds_special_tokens(self) -> bool:
        """To a rendered chat, which a processor may do and a tokenizer never does."""
        if not (getattr(self.processor, "image_token", None) and self.processor.chat_template):
            return False
        return len(self.processor(text=["a"])["input_ids"][0]) > len(self.processor.tokenizer.tokenize("a"))

    def read(self, sources: Sequence[tuple[str, Any]], folder: Path) -> list[Image]:
        """Returns those of one chat. A relative path starts at `folder`."""
        images = [self._read_alone(modality, source, folder) for modality, source in sources]
        in_chat = {
            kind: iter(self._together([each for each in images if each.file.modality == kind])) for kind in MARKS
        }
        return [next(in_chat[each.file.modality]) for each in images]

    def expanded(self, passage: Passage, prompt: Sequence[Message], images: Sequence[Image]) -> Passage:
        """Puts each image's text for the token that the template wrote. `prompt` is that of its last answer."""
        spellings = {self.processor.image_token}
        for image in images:
            spellings |= {image.mark, getattr(self.processor, f"{image.file.modality}_token")}
        marks = list(re.finditer("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))), passage.text))
        count = sum(each.get("content", "").count(mark) for each in prompt for mark in MARKS.values())
        if len(marks) != count:
            raise ValueError(
                f"the prompt shows {len(marks)} images, and not its {count}. Change the row, {OTHER_TEMPLATE}"
            )
        pieces, done, growth = [], 0, [0]
        for mark, image in zip(marks, images, strict=False):
            pieces += [passage.text[done : mark.start()], image.text]
            growth.append(growth[-1] + len(image.text) - len(mark[0]))
            done = mark.end()
        ends = [mark.end() for mark in marks]
        replies = [(at + growth[bisect.bisect_right(ends, at)], reply) for at, reply in passage.replies]
        return replace(passage, text="".join([*pieces, passage.text[done:]]), replies=replies)

    def spans(self, ids: np.ndarray, images: Sequence[Image]) -> list[tuple[int, int]]:
        """From the first placeholder of each image in `ids` to after its last. Later images may be missing."""
        places, edges = np.flatnonzero(self.is_placeholder(ids)), np.cumsum([0, *(each.tokens for each in images)])
        if len(places) not in edges:
            raise ValueError("the text spells the model's image token. Remove it, or drop --parse-special-tokens")
        ends = edges[1:][edges[1:] <= len(places)]
        return [(int(places[start]), int(places[end - 1]) + 1) for start, end in zip(edges, ends, strict=False)]

    def inputs(self, files: Sequence[MediaFile], ids: Tensor) -> dict[str, Any]:
        """Returns what the model takes beside `ids`, which hold these files."""
        found: dict[str, Any] = {}
        for modality in MODALITIES:
            # Each is a sample of its own, since a row holds several chats.
            if samples := [[each] for each in files if each.modality == modality]:
                found |= self._process(samples)
        found = {key: value for key, value in found.items() if key not in ("input_ids", "attention_mask")}
        types = (ids == self.placeholders["image"]).to(torch.long)
        if any(each.modality == "video" for each in files):  # Some families mark a video's tokens as an image's.
            types = torch.as_tensor(self.processor.create_mm_token_type_ids(ids.long().tolist()))
        return found | {key: types for key in found if key.endswith("token_type_ids")}

    def _check_options(self) -> None:
        """A processor ignores what it does not know."""
        known = {}
        for group, name in (("images_kwargs", "image_processor"), ("videos_kwargs", "video_processor")):
            if part := getattr(self.processor, name, None):
                own = self.processor.valid_processor_kwargs.__annotations__[group]
                known[group] = {*part.valid_kwargs.__annotations__, *own.__annotations__} - {"return_tensors"}
        if not known:
            raise ValueError(f"--processor-kwargs is given, but --model has no processor that loads{self._fault}.")
        for name, value in self.options.items():
            keys, valid = [name], set(known).union(*known.values())
            if name in known and isinstance(value, dict):
                keys, valid = list(value), known[name]
            if unknown := [key for key in keys if key not in valid]:
                nearest = difflib.get_close_matches(unknown[0], valid, n=1, cutoff=0)[0]
                raise ValueError(f"--processor-kwargs: the processor takes no {unknown[0]}. The nearest is {nearest}.")

    def _together(self, images: list[Image]) -> list[Image]:
        """Some processors number a chat's images, or size them by their count."""
        if len(images) < 2:
            return images
        first = images[0].file
        if first.modality not in self._places_matter:
            self._places_matter[first.modality] = self._as_one_sample([first] * 2) != [images[0]] * 2
        if not self._places_matter[first.modality]:
            return images
        together = self._as_one_sample([each.file for each in images])
        if [each.tokens for each in together] != [each.tokens for each in images]:
            raise ValueError(
                f"this model sizes {first.in_words} by how many its chat has. Give each row one {first.modality}"
            )
        return together

    def _read_alone(self, modality: str, source: Any, folder: Path) -> Image:
        if not getattr(self.processor, f"{modality}_token", None):
            raise ValueError(f"the row has {IN_WORDS[modality]}, but --model has no processor that loads{self._fault}")
        data, name = _bytes_of(modality, source, folder)
        try:
            return self._as_one_sample([MediaFile(modality, data)])[0]
        except ImportError as error:  # This is no fault of one row, so it must not be skipped.
            raise OSError(f"The processor cannot read {modality}s here. Install what it names: {error}") from None
        except Exception as error:  # Each format has errors of its own.
            reason = "its format is unknown" if "cannot identify" in str(error) else str(error).rstrip(".")
            raise ValueError(f"{name} cannot be read as {IN_WORDS[modality]} ({reason})") from None

    def _as_one_sample(self, files: Sequence[MediaFile]) -> list[Image]:
        places = self._process([files], return_text_replacement_offsets=True)["text_replacement_offsets"][0]
        images = []
        for file, place in zip(files, places, strict=True):
            ids = np.array(self.processor.tokenizer(place["replacement"])["input_ids"])
            mark = place["text"] if file.modality == "video" else self.processor.image_token
            images.append(Image(file, mark, place["replacement"], int(self.is_placeholder(ids).sum())))
        return images

    def _process(self, samples: Sequence[Sequence[MediaFile]], **more: Any) -> Mapping[str, Any]:
        """All files are of one modality."""
        processor, options = self.processor, {**self.options, **more, "padding": True, "return_tensors": "pt"}
        if samples[0][0].modality == "image":
            images = [[open_picture(file.data, self._as_stored) for file in files] for files in samples]
            texts = [" ".join([processor.image_token] * len(files)) for files in samples]
            return processor(text=texts, images=images, **options)
        # Qwen3-VL's processor also replaces the marks that its template writes around a video's token.
        mark = "".join(getattr(processor, f"{name}_token", "") for name in ("vision_start", "video", "vision_end"))
        with tempfile.TemporaryDirectory() as folder:  # The reader takes only paths.
            paths: list[str] = []
            for file in itertools.chain(*samples):
                paths.append(f"{folder}/{len(paths)}")
                Path(paths[-1]).write_bytes(file.data)
            return processor(text=[" ".join([mark] * len(files)) for files in samples], videos=paths, **options)


def _bytes_of(modality: str, source: Any, folder: Path) -> tuple[bytes, str]:
    """Also returns the file's name, for an error."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, bytes):
        return source, f"{IN_WORDS[modality]} in the row"
    if not isinstance(source, str):
        raise ValueError(f"{IN_WORDS[modality]} must be a path, a data: URL or bytes, not {type(source).__name__}")
    if source.startswith("data:"):
        return parse_data_uri(source).data, f"{IN_WORDS[modality]} in the row"
    if source.startswith(("http://", "https://")):
        raise ValueError(f"the {modality} {source} is on the web, where it may change. Download it, and give its path")
    path = folder / source.removeprefix("file://")
    try:
        return path.read_bytes(), str(path)
    except OSError as error:
        raise ValueError(
            f"the {modality} {path} cannot be read ({error.strerror}). Paths start at the data's folder"
        ) from None
