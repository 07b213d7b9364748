"""Tests training on video files. Their processors need torchvision, and their reader torchcodec and FFmpeg."""

import json

import pytest
import torch
import transformers
from transformers.utils.import_utils import is_torchcodec_usable

from tests.commands import flags, metrics, run
from tests.harness import fails_everywhere
from tests.vision import chat, picture, save_vlm

pytestmark = pytest.mark.skipif(not is_torchcodec_usable("video"), reason="torchcodec and FFmpeg are not installed.")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_videos_beside_images_give_the_loss_of_the_processor_s_own_batch(ranks, tmp_path, family):
    from torchcodec.encoders import VideoEncoder

    processor, options = save_vlm(tmp_path / "model", family), {"do_sample_frames": True, "num_frames": 4, "fps": None}
    frames = torch.randint(256, (12, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    VideoEncoder(frames, frame_rate=3).to_file(tmp_path / "clip.mp4")
    picture(0).save(tmp_path / "0.png")
    video, image = {"type": "video", "path": str(tmp_path / "clip.mp4")}, {"path": str(tmp_path / "0.png")}
    chats = [chat(video, "?"), chat(image, " or ", video, "?")]
    tagged = {"prompt": "<image> or <video>?", "completion": "Grey.", "images": ["0.png"], "videos": ["clip.mp4"]}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps({'messages': chats[0]})}\n{json.dumps(tagged)}")
    argv = flags(tmp_path, "run", "--max-length=400", f"--processor-kwargs={json.dumps(options)}", stage=3, steps=1)
    assert "Images: 1. Videos: 2." in ranks(2).run(run, argv)[0]

    model, losses = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model"), []
    for messages in chats:
        batch = processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )
        labels = batch["input_ids"].clone()
        labels[:, : -len("Grey.") - 1] = -100
        losses.append(model(**batch, labels=labels).loss.item())
    assert metrics(tmp_path / "run") == pytest.approx([sum(losses) / 2], rel=1e-4)

    (tmp_path / "clip.mp4").write_text("no video")
    fails_everywhere(ranks(2), "clip.mp4 cannot be read as a video", run, flags(tmp_path, "other", "--max-length=400"))
