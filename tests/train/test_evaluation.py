"""Tests the evaluation, its needles, and extending a context."""

import json
import logging
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus
from deepspeed_alst.train.needles import make_needles
from tests.commands import DOCUMENTS, ONE_ROW_A_STEP, evaluations, flags, metrics, run, write_documents
from tests.harness import build, fails_everywhere, tiny
from tests.vision import letter_tokenizer

load = AutoModelForCausalLM.from_pretrained
SOURCES = {"a.jsonl": DOCUMENTS[:7], "b.jsonl": DOCUMENTS[7:9]}


def losses_of(model, ids):
    ids = torch.tensor(ids)
    return F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none").detach()


@pytest.mark.parametrize(
    ("world", "stage", "section"), [(4, 3, {}), (2, 2, {"disable_in_eval": True, "loss_reduction": "sample"})]
)
def test_losses_by_source_and_by_position_are_those_of_one_device(ranks, tmp_path, world, stage, section):
    for name, documents in SOURCES.items():
        write_documents(tmp_path / name, documents)
    argv = flags(
        tmp_path, "run", "--eval-data", *(str(tmp_path / name) for name in SOURCES), stage=stage, steps=0, **section
    )
    ranks(world).run(run, [flag for flag in argv if not flag.startswith("--data")])

    def mean(documents):
        if section.get("loss_reduction") == "sample":
            return torch.stack([document.mean() for document in documents]).mean().item()
        return torch.cat(documents).mean().item()

    model, (line,) = load(tmp_path / "model"), evaluations(tmp_path / "run").values()
    losses = {str(tmp_path / name): [losses_of(model, ids) for ids in documents] for name, documents in SOURCES.items()}
    everything = [document for documents in losses.values() for document in documents]
    assert line["step"] == 0 and not metrics(tmp_path / "run") and not (tmp_path / "run/final").exists()
    assert line["eval_loss"] == pytest.approx(mean(everything), rel=1e-5)
    by_source = {name: mean(documents) for name, documents in losses.items()}
    assert line["eval_loss_by_source"] == pytest.approx(by_source, rel=1e-5)
    ranges = line["eval_loss_by_position"]
    assert [(span["start"], span["stop"]) for span in ranges] == [(1, 2), (2, 4), (4, 8), (8, 16), (16, 32)]
    for span in ranges:
        expected = torch.cat([document[span["start"] - 1 : span["stop"] - 1] for document in everything])
        assert (span["tokens"], span["loss"]) == (len(expected), pytest.approx(expected.mean().item(), rel=1e-5))


@pytest.fixture
def reader(tmp_path):
    """Returns a folder that holds a model of 64 positions with a tokenizer of letters, and text for it."""
    build(tiny(layers=1, max_position_embeddings=64)).save_pretrained(tmp_path / "model")
    tokenizer = letter_tokenizer()
    tokenizer.model_max_length = 64
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "The quick brown fox jumps over a lazy dog. " * 9}))
    return tmp_path


def needles_of(folder, length):
    encoder = Encoder(str(folder / "model"), 131)
    corpus = Corpus([str(folder / "data.jsonl")], encoder, length, folder / "cache")
    return make_needles([corpus], encoder.text_tokenizer, length), encoder.tokenizer


def test_a_needle_lies_at_its_depth_and_only_its_answer_is_scored(reader):
    needles, tokenizer = needles_of(reader, 1024)
    expected = [(length, quarters / 4) for length in (256, 512, 1024) for quarters in range(5)]
    assert [(needle.length, needle.depth) for needle in needles] == expected
    for needle in needles:
        batch = needle.batch()
        text, answer = (tokenizer.decode(ids[ids >= 0]) for ids in (batch["input_ids"], batch["labels"]))
        assert len(text) == needle.length and text.endswith(answer) and text.count(answer) == 2 and int(answer) > 9999
        assert text.index("\nThe secret") == round(needle.depth * (needle.length - needle.own_tokens))
    with pytest.raises(ValueError, match=r"needs a --max-length of \d+ or more"):
        needles_of(reader, 100)


def test_a_needle_is_found_if_all_its_tokens_are_the_first_choice(ranks, reader):
    """The model is taught the first needle by heart."""
    needles, model = needles_of(reader, 256)[0], load(reader / "model")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(**needles[0].batch()).loss.backward()
        optimizer.step()
    model.save_pretrained(reader / "model")
    needle_flags = f"--eval-data={reader / 'data.jsonl'}", "--eval-needles", "--max-length=256"
    printed = ranks(2).run(run, flags(reader, "run", *needle_flags, steps=0))[0]
    assert "a document has 256 tokens, and the model only 64 positions" in printed
    line = evaluations(reader / "run")[0]
    for needle, cell in zip(needles, line["eval_needles"], strict=True):
        output, count = model(**needle.batch()), len(needle.answer)
        found = output.logits[0, -count - 1 : -1].argmax(1).tolist() == needle.answer
        assert cell == {
            "length": 256,
            "depth": needle.depth,
            "found": found,
            "loss": pytest.approx(output.loss.item(), rel=1e-3),
        }
    assert 0 < line["eval_needle_accuracy"] < 1


def test_needles_count_against_a_table_of_positions(ranks, reader):
    build(tiny("gpt2", max_position_embeddings=64)).save_pretrained(reader / "model")
    (reader / "data.jsonl").write_text(json.dumps({"text": "Short."}))
    needle_flags = f"--eval-data={reader / 'data.jsonl'}", "--eval-needles", "--max-length=256"
    fails_everywhere(ranks(2), "table of only 64 positions", run, flags(reader, "run", *needle_flags, steps=0))


def test_an_extended_model_generates_beyond_its_old_length_without_a_warning(ranks, reader, caplog):
    needle_flags = (
        f"--eval-data={reader / 'data.jsonl'}",
        "--eval-needles",
        "--max-length=256",
        "--save-every=1",
        "--resume",
    )
    ranks(2).run(run, flags(reader, "run", *needle_flags, "--extend-context", steps=1, top=ONE_ROW_A_STEP))
    resuming = flags(reader, "run", *needle_flags, "--extend-context", steps=2, top=ONE_ROW_A_STEP)
    printed = ranks(2).run(run, resuming, with_picture=True)[0]
    assert "64 → 256" in printed and "positions. Add" not in printed
    assert list(evaluations(reader / "run")) == [0, 1, 2] and Image.open(reader / "run/report.png").height > 700
    fails_everywhere(ranks(2), "--extend-context was 'auto'", run, flags(reader, "run", *needle_flags))
    shutil.rmtree(reader / "model")
    logging.getLogger("transformers").addHandler(caplog.handler)
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        caplog.at_level(logging.WARNING, "transformers"),
    ):
        model, tokenizer = load(reader / "run/final"), AutoTokenizer.from_pretrained(reader / "run/final")
        prompt = tokenizer("fox " * 50, return_tensors="pt")
        output = model.generate(**prompt, min_new_tokens=9, max_new_tokens=9, pad_token_id=0)
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert output.shape == (1, 209) and not caplog.messages
    assert model.config.rope_parameters.items() >= {"rope_type": "yarn", "factor": 4}.items()
