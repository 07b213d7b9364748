"""This module runs the model's processor on the images and videos of chats."""

import bisect
import difflib
import functools
import itertools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoProcessor

from deepspeed_alst.corpus.media_files import MediaFile, load_media_file
from deepspeed_alst.corpus.messages import MEDIA_MARKERS, MediaSource, Message
from deepspeed_alst.corpus.passages import Passage
from deepspeed_alst.corpus.pictures import open_picture
from deepspeed_alst.corpus.tags import WITH_ARTICLE
from deepspeed_alst.corpus.template import TRY_ANOTHER_TEMPLATE
from deepspeed_alst.corpus.tokens import any_of

MODALITIES = tuple(MEDIA_MARKERS)  # Caches store a modality as its index here.


class MediaExpansion(NamedTuple):
    """A `MediaExpansion` says what the processor makes of one image or video in a prompt.

    The chat template writes `template_text` for the `file`. The processor replaces that by `expanded_text`, which has
    `placeholder_count` placeholder tokens.
    """

    file: MediaFile
    template_text: str
    expanded_text: str
    placeholder_count: int


class MediaProcessor:
    """A `MediaProcessor` wraps the processor of a vision-language model.

    While a corpus is tokenized, it expands each image and video into placeholder tokens. In training, it makes the
    pixel inputs for a batch's files.

    Args:
        placeholders: For each modality, the id of the token whose embedding the vision encoder's features replace.
        options: Keyword arguments for the processor, from `--processor-kwargs`.
        pictures_as_stored: Whether pictures are opened as they were for runs that began before checkpoint format 5.
    """

    def __init__(
        self,
        model: str,
        placeholders: Mapping[str, int],
        trust_remote_code: bool,
        options: Mapping[str, Any],
        pictures_as_stored: bool,
    ) -> None:
        self.options = options
        self._placeholders = placeholders
        self._pictures_as_stored = pictures_as_stored
        self._depends_on_neighbours: dict[str, bool] = {}  # by modality
        self.processor: Any = None
        self._load_error = ""
        try:
            self.processor = AutoProcessor.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError, ImportError) as error:  # Rows of only text need no processor.
            first_sentence = " ".join(str(error).split()).split(". ")[0]
            self._load_error = f" ({first_sentence})"
        if options:
            self._check_options()

    def is_placeholder(self, ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, list(self._placeholders.values()))

    @functools.cached_property
    def adds_special_tokens(self) -> bool:
        """Returns whether the processor adds a start token to a rendered chat, which a tokenizer never does."""
        if not (getattr(self.processor, "image_token", None) and self.processor.chat_template):
            return False
        return len(self.processor(text=["a"])["input_ids"][0]) > len(self.processor.tokenizer.tokenize("a"))

    def expansions(self, sources: Sequence[MediaSource], folder: Path) -> list[MediaExpansion]:
        """Loads the images and videos of one chat, and returns their expansions. A relative path starts at `folder`."""
        expansions = [self._expand_alone(source, folder) for source in sources]
        for modality in MODALITIES:
            indices = [index for index, source in enumerate(sources) if source.modality == modality]
            if len(indices) > 1:
                in_context = self._expand_in_context([expansions[index] for index in indices])
                for index, expansion in zip(indices, in_context, strict=True):
                    expansions[index] = expansion
        return expansions

    def expand_passage(
        self, passage: Passage, history: Sequence[Message], expansions: Sequence[MediaExpansion]
    ) -> Passage:
        """Returns the passage with each expanded text in the place of what the template wrote for that file.

        `history` has the messages before the passage's last answer, and `expansions` are those of the whole chat.
        """
        spellings = {self.processor.image_token}
        for expansion in expansions:
            spellings.add(expansion.template_text)
            spellings.add(getattr(self.processor, f"{expansion.file.modality}_token"))
        matches = list(any_of(spellings).finditer(passage.text))
        expected = sum(
            message.get("content", "").count(marker) for message in history for marker in MEDIA_MARKERS.values()
        )
        if len(matches) != expected:
            raise ValueError(
                f"the prompt shows {len(matches)} images, and not its {expected}. "
                f"Change the row, {TRY_ANOTHER_TEMPLATE}"
            )

        pieces = []
        copied_up_to = 0
        growth = [0]  # `growth[n]` is how many characters the first `n` expansions add.
        for match, expansion in zip(matches, expansions, strict=False):
            pieces += [passage.text[copied_up_to : match.start()], expansion.expanded_text]
            growth.append(growth[-1] + len(expansion.expanded_text) - len(match[0]))
            copied_up_to = match.end()
        pieces.append(passage.text[copied_up_to:])
        match_ends = [match.end() for match in matches]
        replies = [(start + growth[bisect.bisect_right(match_ends, start)], reply) for start, reply in passage.replies]
        return Passage("".join(pieces), replies)

    def token_ranges(self, ids: np.ndarray, expansions: Sequence[MediaExpansion]) -> list[tuple[int, int]]:
        """Returns for each file in a document the range from its first placeholder in `ids` to after its last.

        `expansions` are those of the whole chat. The document may end before the later ones.
        """
        positions = np.flatnonzero(self.is_placeholder(ids))
        edges = [0, *itertools.accumulate(expansion.placeholder_count for expansion in expansions)]
        if len(positions) not in edges:
            raise ValueError("the text spells the model's image token. Remove it, or drop --parse-special-tokens")
        return [
            (int(positions[start]), int(positions[end - 1]) + 1)
            for start, end in itertools.pairwise(edges)
            if end <= len(positions)
        ]

    def model_inputs(self, files: Sequence[MediaFile], ids: Tensor) -> dict[str, Any]:
        """Returns what the model takes for these files, such as `pixel_values`, beside their `[1, tokens]` `ids`."""
        inputs: dict[str, Any] = {}
        for modality in MODALITIES:
            # Each file is a sample of its own, since a row holds several chats.
            if samples := [[file] for file in files if file.modality == modality]:
                inputs |= self._process(samples)
        inputs.pop("input_ids", None)
        inputs.pop("attention_mask", None)

        # The processor's token types describe its own short texts, so they are made again for `ids`.
        if any(file.modality == "video" for file in files):  # Some families give a video's tokens an image's type.
            token_types = torch.as_tensor(self.processor.create_mm_token_type_ids(ids.long().tolist()))
        else:
            token_types = (ids == self._placeholders["image"]).to(torch.long)
        for key in inputs:
            if key.endswith("token_type_ids"):
                inputs[key] = token_types
        return inputs

    def _check_options(self) -> None:
        """Raises `ValueError` for an option that the processor does not know, since it would ignore that in silence."""
        keys_by_group = self._option_keys()
        if not keys_by_group:
            raise ValueError(f"--processor-kwargs is given, but --model has no processor that loads{self._load_error}.")
        top_level_keys = set(keys_by_group).union(*keys_by_group.values())
        for name, value in self.options.items():
            if name in keys_by_group and isinstance(value, dict):
                for key in value:
                    _check_option(key, keys_by_group[name])
            else:
                _check_option(name, top_level_keys)

    def _option_keys(self) -> dict[str, set[str]]:
        """Returns the keys that the processor takes in `images_kwargs` and in `videos_kwargs`, if it has such parts."""
        keys_by_group = {}
        for group, attribute in (("images_kwargs", "image_processor"), ("videos_kwargs", "video_processor")):
            if sub_processor := getattr(self.processor, attribute, None):
                group_type = self.processor.valid_processor_kwargs.__annotations__[group]
                keys = {*sub_processor.valid_kwargs.__annotations__, *group_type.__annotations__}
                keys_by_group[group] = keys - {"return_tensors"}
        return keys_by_group

    def _expand_alone(self, source: MediaSource, folder: Path) -> MediaExpansion:
        modality = source.modality
        if not getattr(self.processor, f"{modality}_token", None):
            raise ValueError(
                f"the row has {WITH_ARTICLE[modality]}, but --model has no processor that loads{self._load_error}"
            )
        file, name = load_media_file(source, folder)
        try:
            return self._expand_as_one_sample([file])[0]
        except ImportError as error:  # This is no fault of one row, so it must not be skipped as a `ValueError` is.
            raise OSError(f"The processor cannot read {modality}s here. Install what it names: {error}") from None
        except Exception as error:  # Each format has errors of its own.
            reason = "its format is unknown" if "cannot identify" in str(error) else str(error).rstrip(".")
            raise ValueError(f"{name} cannot be read as {WITH_ARTICLE[modality]} ({reason})") from None

    def _expand_in_context(self, alone: list[MediaExpansion]) -> list[MediaExpansion]:
        """Returns the expansions that one chat's files of one modality have together, given those they have `alone`.

        Some processors number a chat's images, which is followed here. Some size them by their count, which is refused,
        since in training each file is processed as a sample of its own.
        """
        first_file = alone[0].file
        modality = first_file.modality
        if modality not in self._depends_on_neighbours:
            as_pair = self._expand_as_one_sample([first_file, first_file])
            self._depends_on_neighbours[modality] = as_pair != [alone[0], alone[0]]
        if not self._depends_on_neighbours[modality]:
            return alone
        together = self._expand_as_one_sample([expansion.file for expansion in alone])
        for expansion_together, expansion_alone in zip(together, alone, strict=True):
            if expansion_together.placeholder_count != expansion_alone.placeholder_count:
                raise ValueError(
                    f"this model sizes {WITH_ARTICLE[modality]} by how many its chat has. Give each row one {modality}"
                )
        return together

    def _expand_as_one_sample(self, files: Sequence[MediaFile]) -> list[MediaExpansion]:
        replacements = self._process([files], return_text_replacement_offsets=True)["text_replacement_offsets"][0]
        expansions = []
        for file, replacement in zip(files, replacements, strict=True):
            ids = np.array(self.processor.tokenizer(replacement["replacement"])["input_ids"])
            expansion = MediaExpansion(
                file=file,
                template_text=replacement["text"] if file.modality == "video" else self.processor.image_token,
                expanded_text=replacement["replacement"],
                placeholder_count=int(self.is_placeholder(ids).sum()),
            )
            expansions.append(expansion)
        return expansions

    def _process(self, samples: Sequence[Sequence[MediaFile]], **extra_options: Any) -> Mapping[str, Any]:
        """Calls the processor on samples whose files are all of one modality, with only their tokens for text."""
        options = {**self.options, **extra_options, "padding": True, "return_tensors": "pt"}
        if samples[0][0].modality == "image":
            return self._process_images(samples, options)
        return self._process_videos(samples, options)

    def _process_images(self, samples: Sequence[Sequence[MediaFile]], options: dict[str, Any]) -> Mapping[str, Any]:
        images = [[open_picture(file.data, self._pictures_as_stored) for file in files] for files in samples]
        texts = [" ".join([self.processor.image_token] * len(files)) for files in samples]
        return self.processor(text=texts, images=images, **options)

    def _process_videos(self, samples: Sequence[Sequence[MediaFile]], options: dict[str, Any]) -> Mapping[str, Any]:
        # Qwen3-VL's processor also replaces the two tokens that its template writes around a video's token.
        token_names = ("vision_start_token", "video_token", "vision_end_token")
        video_text = "".join(getattr(self.processor, name, "") for name in token_names)
        texts = [" ".join([video_text] * len(files)) for files in samples]
        with tempfile.TemporaryDirectory() as folder:  # The processor's video reader takes only paths.
            paths = []
            for number, file in enumerate(itertools.chain.from_iterable(samples)):
                path = Path(folder, str(number))
                path.write_bytes(file.data)
                paths.append(str(path))
            return self.processor(text=texts, videos=paths, **options)


def _check_option(key: str, valid_keys: set[str]) -> None:
    if key not in valid_keys:
        nearest = difflib.get_close_matches(key, valid_keys, n=1, cutoff=0)[0]
        raise ValueError(f"--processor-kwargs: the processor takes no {key}. The nearest is {nearest}.")
