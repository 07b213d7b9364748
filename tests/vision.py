"""Tiny vision-language models, and folders of them with a processor."""

import tokenizers
import transformers
from PIL import Image

from deepspeed_alst.verifier.shrink import build, shrink

SPECIALS = ["<pad>", "<image>", "</s>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:\n{% for part in m.content %}"
    "{{ MARK if part.type == 'image' else '<boi><video><eoi>' if part.type == 'video' else part.text }}"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)


def vlm(family, layers=None, **vision):
    config = shrink(transformers.AutoConfig.for_model(family, **({"vision_config": {}} if "gemma4" in family else {})))
    config.vision_config.update(vision)
    if layers:
        text = config.text_config
        text.update(
            {
                "num_hidden_layers": layers,
                **({"layer_types": text.layer_types[-layers:]} if "layer_types" in text else {}),
            }
        )
    return build(config, kind=transformers.AutoModelForImageTextToText)


def letter_tokenizer(specials=SPECIALS, **names):
    """One token for each character, and one for two line feeds."""
    letters = [*specials, *(chr(code) for code in (10, *range(32, 127))), "\n\n"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(letters)}, [("\n", "\n")]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", extra_special_tokens=names
    )


def save_vlm(folder, family):
    if family == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        tokenizer, template = letter_tokenizer(image_token="<image>"), TEMPLATE.replace("MARK", "'<image>'")
        processor = transformers.LlavaProcessor(
            pixels, tokenizer, 4, "default", template, num_additional_image_tokens=1
        )
    elif family.startswith("qwen"):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
        names = {"image_token": "<image>", "video_token": "<video>", "vision_start_token": "<boi>"}
        tokenizer = letter_tokenizer(
            ["<pad>", "<image>", "<video>", "</s>", "<boi>", "<eoi>"], vision_end_token="<eoi>", **names
        )
        kind = "Qwen2_5_VL" if family == "qwen2_5_vl" else "Qwen3VL"
        videos = transformers.Qwen2VLVideoProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLVideoProcessor
        processor = getattr(transformers, f"{kind}Processor")(
            transformers.Qwen2VLImageProcessor(**sizes),
            tokenizer,
            videos(**sizes),
            chat_template=TEMPLATE.replace("MARK", "'<boi><image><eoi>'"),
        )
    else:
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        tokenizer, template = (
            letter_tokenizer([*SPECIALS, "<boi>", "<eoi>"], **names),
            TEMPLATE.replace("MARK", "'<boi>'"),
        )
        processor = transformers.Gemma3Processor(pixels, tokenizer, template, image_seq_length=4)
    vlm(family, 3 if family == "qwen3_vl" else 2).save_pretrained(folder)
    processor.save_pretrained(folder)
    return transformers.AutoProcessor.from_pretrained(folder)  # Some families load a tokenizer class of their own.


def picture(number):
    return (
        Image.radial_gradient("L")
        .resize((20 + number, 24))
        .point(lambda value: value * (number + 1) % 256)
        .convert("RGB")
    )


def chat(*parts, answer="Grey."):
    """A part that is no string is an image's."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image", **part} for part in parts]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
