"""Tiny vision-language models, and folders that hold one with its processor."""

import tokenizers
import transformers
from PIL import Image

from deepspeed_alst.verifier.shrink import build, shrink

SPECIALS = ["<pad>", "<image>", "</s>"]
# `MARK` stands for the text by which a family marks an image.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:\n{% for part in m.content %}"
    "{{ MARK if part.type == 'image' else '<boi><video><eoi>' if part.type == 'video' else part.text }}"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)


def vlm(family, layers=None, **vision):
    """Returns a tiny model with this many decoder `layers`. `vision` overrides values of the tower's config."""
    options = {"vision_config": {}} if "gemma4" in family else {}  # Its default config has no tower.
    config = shrink(transformers.AutoConfig.for_model(family, **options))
    config.vision_config.update(vision)
    if layers:
        changes = {"num_hidden_layers": layers}
        if "layer_types" in config.text_config:
            changes["layer_types"] = config.text_config.layer_types[-layers:]
        config.text_config.update(changes)
    return build(config, kind=transformers.AutoModelForImageTextToText)


def letter_tokenizer(specials=SPECIALS, **named_tokens):
    """Returns a tokenizer with one token for each character, and one for two line feeds."""
    tokens = [*specials, "\n", *map(chr, range(32, 127)), "\n\n"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[("\n", "\n")]))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", extra_special_tokens=named_tokens
    )


def save_vlm(folder, family):
    """Saves a tiny model and its processor in `folder`, and returns the processor as it loads from there."""
    if family == "llava":
        processor = _llava_processor()
    elif family == "qwen2_5_vl":
        processor = _qwen_processor(transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor)
    elif family.startswith("qwen"):
        processor = _qwen_processor(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor)
    else:
        processor = _gemma3_processor()
    vlm(family, 3 if family == "qwen3_vl" else 2).save_pretrained(folder)
    processor.save_pretrained(folder)
    return transformers.AutoProcessor.from_pretrained(folder)  # Some families load a tokenizer class of their own.


def _llava_processor():
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        letter_tokenizer(image_token="<image>"),
        patch_size=4,
        vision_feature_select_strategy="default",
        chat_template=TEMPLATE.replace("MARK", "'<image>'"),
        num_additional_image_tokens=1,
    )


def _qwen_processor(processor_class, video_processor_class):
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    tokenizer = letter_tokenizer(
        ["<pad>", "<image>", "<video>", "</s>", "<boi>", "<eoi>"],
        vision_end_token="<eoi>",
        image_token="<image>",
        video_token="<video>",
        vision_start_token="<boi>",
    )
    return processor_class(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        video_processor_class(**sizes),
        chat_template=TEMPLATE.replace("MARK", "'<boi><image><eoi>'"),
    )


def _gemma3_processor():
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}),
        letter_tokenizer([*SPECIALS, "<boi>", "<eoi>"], image_token="<image>", boi_token="<boi>", eoi_token="<eoi>"),
        chat_template=TEMPLATE.replace("MARK", "'<boi>'"),
        image_seq_length=4,
    )


def picture(number):
    """Returns a small image whose width and shades depend on `number`."""
    gradient = Image.radial_gradient("L").resize((20 + number, 24))
    return gradient.point(lambda value: value * (number + 1) % 256).convert("RGB")


def chat(*parts, answer="Grey."):
    """Returns a user's message and its answer. Each part is a text, or a dict with the fields of an image."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image", **part} for part in parts]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
