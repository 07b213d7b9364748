"""Chats with images become what the model's processor makes of them."""

import argparse
import base64
import functools
import json
import shutil
from unittest import mock

import datasets
import pytest
import tokenizers
import torch
import transformers

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.media_files import load_media_file
from deepspeed_alst.corpus.messages import MediaSource
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.packing import Corpus
from tests.vision import chat, picture, save_vlm

TALK = [*chat({"path": "pics/0.png"}, "And ", {"path": "pics/1.png"}, "?"), *chat({"path": "pics/2.png"}, answer="No.")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlm")
    for family in ("llava", "gemma3"):
        save_vlm(root / family, family)
    return root


def make_encoder(model, processor_kwargs=None, **options):
    flags = argparse.Namespace(
        **vars(DataOptions(**options)), model=str(model), trust_remote_code=False, processor_kwargs=processor_kwargs
    )
    return Encoder.from_flags(flags)


@pytest.fixture(scope="module")
def gemma3_encoder(folders):
    """Returns a function that gives an encoder for some flags. Tests that patch nothing share these encoders."""
    return functools.cache(functools.partial(make_encoder, folders / "gemma3"))


@pytest.fixture
def read(tmp_path, gemma3_encoder):
    """Returns a function that writes rows beside three pictures and makes their corpus, by default for Gemma-3."""
    (tmp_path / "data/pics").mkdir(parents=True)
    for number in range(3):
        picture(number).save(tmp_path / f"data/pics/{number}.png")

    def read(rows, model=None, max_length=5000, name="data", **options):
        if rows:
            (tmp_path / "data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        encoder = make_encoder(model, **options) if model else gemma3_encoder(**options)
        return Corpus([str(tmp_path / name)], encoder, max_length, tmp_path / ".cache")

    return read


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(
    "model", ["llava", "gemma3", pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", marks=pytest.mark.extended)]
)
def test_a_batch_is_the_processors(read, folders, model):
    model = model if "/" in model else folders / model
    batch = read([{"messages": TALK}], model).batch([0])
    processor = transformers.AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(TALK)
    expected = processor(text=[text], images=[list(map(picture, range(3)))], return_tensors="pt")
    length = batch["input_ids"].shape[1]
    assert expected["input_ids"].shape[1] - length in (0, 1)  # What follows the last stop token is left out.
    if "pixel_attention_mask" in batch:  # Its tiles are padded by sample, with black ones.
        real = batch["pixel_values"].flatten(2).any(2)
        batch |= {key: batch[key][real][None] for key in batch if key.startswith("pixel")}
    for key in expected.keys() - {"attention_mask"}:
        assert torch.equal(batch[key], expected[key][:, :length] if key.endswith("_ids") else expected[key]), key
    answers = processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0], skip_special_tokens=True)
    assert answers.replace(" ", "") == "Grey.No."


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("parts", [["Hi"], [{"path": "pics/0.png"}, "Hi"]], ids=["text", "image"])
def test_a_chat_has_the_start_token_that_it_has_at_inference(read, folders, tmp_path, monkeypatch, written, parts):
    processor = transformers.AutoProcessor.from_pretrained(shutil.copytree(folders / "llava", tmp_path / "model"))
    processor.tokenizer.bos_token = "<pad>"
    processor.chat_template = written + processor.chat_template
    starting = tokenizers.processors.TemplateProcessing("<pad> $A", special_tokens=[("<pad>", 0)])
    processor.tokenizer.backend_tokenizer.post_processor = starting
    processor.save_pretrained(tmp_path / "model")
    batch = read([{"messages": chat(*parts)}], tmp_path / "model").batch([0])
    monkeypatch.chdir(tmp_path / "data")
    expected = processor.apply_chat_template(chat(*parts), tokenize=True, return_dict=True)["input_ids"]
    assert batch["input_ids"].tolist() == expected and expected[0].count(0) == 1
    assert processor.decode(batch["labels"][batch["labels"] >= 0]) == "Grey.</s>"


def test_images_are_numbered_as_the_processor_numbers_them(read, folders):
    """MiniCPM-V's processor numbers the images of a chat."""
    plain = transformers.LlavaProcessor.replace_image_token

    def numbered(self, image_inputs, image_idx, **kwargs):
        return f"#{image_idx}" + plain(self, image_inputs, image_idx, **kwargs)

    with mock.patch.object(transformers.LlavaProcessor, "replace_image_token", numbered):
        ids = read([{"messages": TALK}], folders / "llava").batch([0])["input_ids"][0]
    text = transformers.AutoTokenizer.from_pretrained(folders / "llava").decode(ids, skip_special_tokens=True)
    assert "#0And #1?" in text and "#2" in text


def test_images_that_are_sized_by_their_count_are_refused(read, folders):
    """LLaVA-OneVision's processor sizes images by how many a chat has."""

    def sized(self, image_inputs, image_idx, **kwargs):
        return self.image_token * (16 // len(image_inputs["pixel_values"]))

    sizing = mock.patch.object(transformers.LlavaProcessor, "replace_image_token", sized)
    with sizing, pytest.raises(ValueError, match=r"rows.jsonl.*2.*Give each row one image"):
        read([{"messages": chat({"path": "pics/0.png"})}, {"messages": TALK}], folders / "llava")


def test_every_layout_gives_the_same_batch(read, tmp_path):
    expected = read([{"messages": chat({"path": "pics/0.png"}, "What?")}]).batch([0])
    path = tmp_path / "data/pics/0.png"
    answer = {"role": "assistant", "content": "Grey."}
    url = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"},
    }
    for row in [
        {"messages": chat({"image": str(path)}, "What?")},
        {"messages": chat({}, "What?"), "images": ["pics/0.png"]},
        {"messages": [{"role": "user", "content": [url, "What?"]}, answer]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Grey."}],
            "image": "pics/0.png",
        },
        {"prompt": "What?", "completion": "Grey.", "image": "pics/0.png"},
    ]:
        assert same(read([row]).batch([0]), expected), row
    table = datasets.Dataset.from_list([{"messages": chat({}, "What?"), "images": [picture(0)]}])
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "table.parquet")
    assert all(same(read(None, name=name).batch([0]), expected) for name in ("saved", "table.parquet"))


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+/8AYQ==",
        "data:image/png;base64,+/8AYQ",
        "data:image/png;name=a.png;base64,+/8A\r\nYQ==\n",
        "data:;base64,%2B%2F8AYQ%3D%3D",
        "data:image/png,%FB%FF%00a",
    ],
)
def test_data_urls_are_read_as_in_a_browser(tmp_path, url):
    file, _ = load_media_file(MediaSource("image", url), tmp_path)
    assert file.data == b"\xfb\xff\0a"


@pytest.mark.parametrize("max_length", [18, 23, 31])
def test_no_image_is_split(read, folders, max_length):
    rows = [{"messages": [*chat({"path": "pics/0.png"}), *chat("Then", {"path": "pics/1.png"}), *chat("x")] * 2}]
    corpus, whole = (read(rows, folders / "llava", length) for length in (max_length, 5000))
    assert corpus.summary["labels"] == whole.summary["labels"] and corpus.summary["split"]
    for row in range(len(corpus)):
        batch = corpus.batch([row])
        assert batch["input_ids"].numel() <= max_length
        assert (batch["input_ids"] == 1).sum() == 16 * len(batch.get("pixel_values", ()))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat({"path": "pics/9.png"})}, r"the image .*pics/9.png cannot be read"),
        ({"messages": chat({"path": "rows.jsonl"})}, r"rows.jsonl cannot be read as an image"),
        ({"messages": chat({"path": "pics/cut.png"})}, r"cut.png cannot be read as an image"),
        ({"messages": chat({"url": "https://example.org/a.png"})}, "Download it"),
        ({"messages": chat({"url": "data:image/png;base64,-_8AYQ=="})}, "invalid data URI"),
        ({"messages": chat({}, {}), "images": ["pics/0.png"]}, "2 places for an image, but the row lists 1"),
        ({"messages": [{"role": "assistant", "content": "Hi"}] * 2, "image": "pics/0.png"}, "0 places for an image"),
        ({"messages": chat({})}, "1 places for an image, but the row lists 0"),
        ({"messages": [{**turn, "role": "assistant"} for turn in chat({"path": "pics/0.png"})]}, "an answer holds an"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}, *chat()]}, "part of the type audio"),
    ],
)
def test_a_bad_row_is_named(read, tmp_path, row, message):
    (tmp_path / "data/pics/cut.png").write_bytes((tmp_path / "data/pics/0.png").read_bytes()[:-90])
    with pytest.raises(ValueError, match=rf"rows.jsonl.*2.*{message}"):
        read([{"messages": chat("Hi")}, row])
    assert read([{"messages": TALK}, row, {"messages": TALK}], skip_bad_rows=True).summary["images"] == 6


def test_text_rows_are_read_without_their_images(read):
    corpus = read([{"text": "A cat", "image": "https://example.org/a.png"}])
    assert not corpus.summary["images"] and "only chats can place" in corpus.describe()


def test_an_image_longer_than_a_row(read, folders):
    with pytest.raises(ValueError, match="an image takes 16 tokens"):
        read([{"messages": TALK}], folders / "llava", 17)


def asking(text, **columns):
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "A cat."}], **columns}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking("<image>What?", images=[]), "has the tag <image>, but the row lists no image"),
        (asking("<image>What?", image_path="pics/0.png"), "--columns images=image_path"),
        (asking("<video>What?", videos=["a.mp4"]), "<video> for `videos`, which this model cannot take"),
        (asking("<image><audio>What?", images=["pics/0.png"], audios=["a.wav"]), "<audio> for `audios`"),
        ({"prompt": "<image>What?", "completion": "A cat."}, "has the tag <image>"),
    ],
)
def test_a_tag_without_its_file_is_a_bad_row(read, row, message):
    with pytest.raises(ValueError, match=message):
        read([row])


@pytest.mark.parametrize(
    ("file", "old", "new"), [("processor_config.json", '"height": 16', '"height": 8'), ("tokenizer.json", '"Z"', '"Ω"')]
)
def test_tokens_are_made_anew_when_the_model_s_files_change(read, folders, tmp_path, file, old, new):
    model = shutil.copytree(folders / "gemma3", tmp_path / "model")
    cache = read([{"messages": TALK}], model).folder
    assert read(None, model).folder == cache and old in (model / file).read_text()
    (model / file).write_text((model / file).read_text().replace(old, new))
    assert read(None, model).folder != cache


def test_the_processor_s_options_are_applied_or_refused(read, folders):
    rows = [{"messages": TALK}]
    corpus = read(rows, folders / "gemma3", processor_kwargs={"size": {"height": 8, "width": 8}})
    assert corpus.batch([0])["pixel_values"].shape[-1] == 8
    with pytest.raises(ValueError, match=r"takes no sise\. The nearest is size"):
        read(rows, folders / "gemma3", processor_kwargs={"images_kwargs": {"sise": 8}})
