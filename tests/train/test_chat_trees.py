"""The training command keeps the documents of a chat in one row, and counts their distinct tokens."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from deepspeed_alst.batch.documents import find_documents
from deepspeed_alst.batch.forest import find_forest
from deepspeed_alst.cli import main
from deepspeed_alst.config import Settings
from deepspeed_alst.corpus.bundles import will_share_prefixes
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus
from tests.commands import flags, metrics, run
from tests.harness import assert_close, build, documents_of, oracle, tiny, weights
from tests.vision import letter_tokenizer

# Like a reasoning model's template, this one leaves the thoughts of earlier answers out of the history.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content if loop.last else m.content.split('|')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MAX_LENGTH = 200


def chat(number, turns):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Question {turn} of chat {number}?"})
        messages.append({"role": "assistant", "content": f"Hm{'m' * turn}|Yes."})
    return {"messages": messages}


@pytest.fixture
def folder(tmp_path):
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    build(tiny(layers=1, max_position_embeddings=256)).save_pretrained(tmp_path / "model")
    chats = [chat(number, turns) for number, turns in enumerate([4, 1, 6, 2, 3, 4, 2])]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return tmp_path


def corpus_of(folder, together):
    encoder = Encoder(str(folder / "model"), 131, keeps_chats_together=together)
    return Corpus([str(folder / "data.jsonl")], encoder, MAX_LENGTH, folder / "cache")


def all_documents(corpus):
    return sorted((ids.tolist(), labels.tolist()) for ids, labels in documents_of(corpus.batch(range(len(corpus)))))


def test_rows_hold_the_same_documents_and_count_distinct_tokens(folder):
    apart, together = corpus_of(folder, False), corpus_of(folder, True)
    assert all_documents(together) == all_documents(apart)
    assert len(together) < 0.7 * len(apart)
    assert together.row_tokens.max() > 1.5 * MAX_LENGTH
    for row in range(len(together)):
        counted = 0
        for stored in together.bundles(row):
            batch = together.batch_of([stored])
            forest = find_forest(batch["input_ids"][0].numpy(), find_documents(batch).edges())
            assert stored.bundle.distinct == (forest.distinct if forest else batch["input_ids"].numel())
            counted += stored.bundle.distinct
        assert counted <= MAX_LENGTH


def test_the_preview_shows_both_counts(folder, capsys):
    assert main(["data", f"--model={folder / 'model'}", f"--data={folder / 'data.jsonl'}", "--max-length=200"]) == 0
    corpus, printed = corpus_of(folder, True), capsys.readouterr().out
    assert f"Tokens: {corpus.summary['tokens']:,}." in printed
    assert f"counted once: {corpus.distinct_tokens:,}." in printed
    assert "are distinct" in printed


@pytest.mark.parametrize("size", [2, 1], ids=["one replica", "two replicas"])
def test_a_run_equals_plain_transformers_on_each_document_alone(ranks, folder, size):
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": 0.25}}, "scheduler": None, "train_micro_batch_size_per_gpu": 1}
    argv = flags(folder, "run", f"--max-length={MAX_LENGTH}", "--seed=0", size=size, top=sgd)
    ranks(2).run(run, argv, with_forecast=True)

    corpus = corpus_of(folder, True)
    order = corpus.order(0, 0)
    steps = [[corpus.batch([next(order) for _ in range(4)])] for _ in range(2)]
    plain = AutoModelForCausalLM.from_pretrained(folder / "model")
    start = weights(plain)
    update, losses, _ = oracle(plain, steps)
    assert metrics(folder / "run") == pytest.approx(losses, rel=1e-4)
    trained = weights(AutoModelForCausalLM.from_pretrained(folder / "run/final"))
    assert_close({name: trained[name] - start[name] for name in start}, update, tolerance=1e-3)


def test_a_resumed_run_keeps_its_rows_when_sharing_is_turned_off(ranks, folder):
    def argv(name, *more, **options):
        return flags(folder, name, f"--max-length={MAX_LENGTH}", "--save-every=1", *more, **options)

    ranks(2).run(run, argv("run"))
    unbroken = metrics(folder / "run")
    shutil.rmtree(folder / "run/checkpoints/step-2")
    ranks(2).run(run, argv("run", "--resume", share_prefixes=False))
    assert metrics(folder / "run") == pytest.approx(unbroken, rel=1e-4)


def test_chats_stay_apart_where_nothing_would_be_shared():
    assert will_share_prefixes(Settings(), tiny(classifier_dropout=0.1))
    assert not will_share_prefixes(Settings(share_prefixes=False), tiny())
    assert not will_share_prefixes(Settings(), tiny(attention_dropout=0.1))
    assert not will_share_prefixes(Settings(), tiny("gpt2", resid_pdrop=0.1))
