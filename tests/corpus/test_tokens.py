"""Tokenizing in pieces and on several cores changes no token."""

import argparse
import copy
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import LlamaTokenizer

from deepspeed_alst.corpus import build, tokens
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.tokens import TextTokenizer
from tests.corpus.rows import CHAT, everything, lines, trained

CODE = Path(argparse.__file__).read_text()[:30_000]
WORDS = [
    "Zoë's",
    "你好",
    "世界、",
    "。",
    "🙂",
    "12345",
    "it",
    "'s",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "...",
    "</s>",
    "<|im_end|>",
]
TEXTS = {
    "code": CODE,
    "mixed": "".join(random.Random(0).choices(WORDS, k=9000)),
    "no spaces": "".join(random.Random(1).choices(WORDS[1:6], k=9000)),
}


@pytest.fixture(scope="module")
def tokenizers(encoder):
    """Returns a byte-level tokenizer, and one like Llama 2's, which adds a space before a text and a start token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    untrained = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, add_bos_token=True)
    sentencepiece = untrained.train_new_from_iterator([*" ".join(TEXTS.values()).split(" "), "\n", "0"], 900)
    return {"bytes": encoder.tokenizer, "sentencepiece": sentencepiece}


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, tokenizers):
    return tokenizers[request.param]


@pytest.fixture(scope="module")
def wrapped(tokenizer):
    return TextTokenizer(tokenizer)


@pytest.fixture(scope="module")
def encoder_with_marks(tokenizer, tmp_path_factory):
    """Returns an encoder whose tokenizer has special tokens that swallow the spaces after or before them."""
    tokenizer = copy.deepcopy(tokenizer)
    marks = {"<|bot|>": {"rstrip": True}, "<|end|>": {"lstrip": True}, "<|plain|>": {}}
    tokenizer.add_tokens([AddedToken(mark, special=True, normalized=False, **how) for mark, how in marks.items()])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return Encoder(str(folder), len(tokenizer))


@pytest.mark.parametrize("name", TEXTS)
def test_pieces_have_the_tokens_of_the_whole(tokenizer, wrapped, name):
    text = TEXTS[name]
    assert len(text) > tokens._PIECE_SIZE
    pieces = list(wrapped.split_stream([text[:999], text[999:]], 50))
    assert "".join(pieces) == text and len(pieces) > 40
    for parse in (False, True):
        expected = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not parse, verbose=False)
        ids_of_pieces = [wrapped.ids(piece, parse, continues=index > 0) for index, piece in enumerate(pieces)]
        assert np.concatenate(ids_of_pieces).tolist() == expected
        assert wrapped.ids(text, parse).tolist() == expected


@pytest.mark.parametrize("parse", [False, True])
def test_there_is_one_start_token(tokenizers, tmp_path, parse):
    tokenizer = tokenizers["sentencepiece"]
    tokenizer.save_pretrained(tmp_path)
    encoder = Encoder(str(tmp_path), len(tokenizer), DataOptions(parse_special_tokens=parse))
    for text in ("it", "<s>it</s>"):
        ids = encoder.encode({"text": text}).documents[0][:, 0].tolist()
        assert ids.count(tokenizer.bos_token_id) == ids.count(tokenizer.eos_token_id) == 1
        assert (ids[0], ids[-1]) == (tokenizer.bos_token_id, tokenizer.eos_token_id)


@pytest.mark.parametrize("header", ["[/INST]", "[/INST] ", "Answer:\n", "<|bot|>\n", "<|bot|>", "<|plain|>", "it"])
def test_each_answer_follows_the_tokens_of_its_prompt_alone(encoder_with_marks, header):
    """This holds also where a prompt's end and an answer's start would merge, or a special token swallows spaces."""
    tokenizer = encoder_with_marks.tokenizer
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}Q {{ m.content }}HEADER"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    ).replace("HEADER", f"{{{{ {header!r} }}}}")
    generator = random.Random(0)
    for _ in range(20):
        texts = ["".join(generator.choices(WORDS[:-2], k=4)) + "x" for _ in range(12)]
        chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 6, texts, strict=True)]
        runs = sorted(trained(encoder_with_marks, {"messages": chat}), key=lambda run: len(run[0]))
        assert len(runs) == 6
        for turn, (before, text) in enumerate(runs):
            assert before == tokenizer.apply_chat_template(chat[: 2 * turn + 1])["input_ids"]
            assert text.strip() == texts[2 * turn + 1].strip() + "<|end|>"


def test_workers_keep_order_and_warnings(read, encoder, tmp_path):
    rows = [{"text": f"row {n} <|im_end|>"} if n % 2 else {"messages": CHAT * (1 + n % 7)} for n in range(60)]
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text(CODE)
    (tmp_path / "set/b.jsonl").write_text(lines(*rows[:30], {"bad": 1}, *rows[30:]))
    alone = read("set", max_length=10**5, skip_bad_rows=True)
    two_cores = mock.patch("os.sched_getaffinity", lambda _: {0, 1}, create=True)
    with mock.patch.object(build, "_JOB_SIZE", 500), two_cores:
        shared = read("set", max_length=10**5 + 1, skip_bad_rows=True)
        with pytest.raises(ValueError, match=r"b\.jsonl, line 31"):
            read("set")
    assert everything(shared) == everything(alone) and shared.describe() == alone.describe()
    expected = encoder.tokenizer.encode(CODE, verbose=False)
    assert everything(shared)["input_ids"][: len(expected)] == expected
