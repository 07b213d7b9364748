"""These tests cover which files of a folder or data set are read."""

import os
from unittest import mock

import datasets
import pytest

from deepspeed_alst.corpus import model_files
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.mixture import load_corpora
from deepspeed_alst.corpus.packing import Corpus
from deepspeed_alst.corpus.sources import Selection
from deepspeed_alst.train.arguments import parse
from tests.corpus.rows import CHAT, ROWS, everything, lines

HELD_OUT = [{"text": "held out"}]
CARD = "---\nlicense: mit\n{}---\n# A card\n"
CONFIGS = """configs:
- config_name: en
  data_files: [{split: train, path: en/a.jsonl}, {split: test, path: en/b.jsonl}]
- config_name: fr
  data_files: fr/*
"""


@pytest.fixture
def folder(tmp_path):
    def folder(**contents):
        for name, content in contents.items():
            (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / name).write_text(content)
        return "set"

    return folder


@pytest.fixture
def same(read):
    """Returns a function that says whether a corpus has just these rows."""
    return lambda corpus, rows: everything(corpus) == everything(read("expected.jsonl", lines(*rows)))


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-0.jsonl"),
        ("a.jsonl", "dev/a.jsonl"),
    ],
)
def test_a_downloaded_data_set(read, folder, same, training, test):
    metadata = {"README.md": CARD.format(""), "dataset_infos.json": "{}", "LICENSE": "MIT", ".gitattributes": "*"}
    name = folder(**metadata, **{training: lines(*ROWS), test: lines(*HELD_OUT), "logo.svg": "<svg/>"})
    corpus = read(name)
    assert same(corpus, ROWS)
    assert "read the split train, and left out" in corpus.describe() and "README.md" in corpus.describe()
    assert same(read(name, selection=Selection(for_evaluation=True)), HELD_OUT)
    assert read(name, selection=Selection("all")).summary["documents"] == 3
    with pytest.raises(ValueError, match=r"no split other\. Give --split one of"):
        read(name, selection=Selection("other"))
    assert "held-out split" in read("test.jsonl", lines(*ROWS)).describe()


def test_a_card_names_subsets_and_splits(read, folder, same):
    contents = {"en/a.jsonl": lines(*ROWS), "en/b.jsonl": lines(*HELD_OUT), "fr/a.jsonl": lines(ROWS[1])}
    name = folder(**contents, **{"README.md": CARD.format(CONFIGS)})
    assert same(read(name, selection=Selection(subset="en")), ROWS)
    assert same(read(name, selection=Selection("test", "en")), HELD_OUT)
    assert same(read(name, selection=Selection(subset="fr")), ROWS[1:])
    with pytest.raises(ValueError, match=r"'en', 'fr'.*--subset"):
        read(name)


def test_prose_and_code_keep_their_readme_and_tests(read, folder, same):
    contents = {"README.md": "# Hello", "a.py": "x = 1", "tests/test_a.py": "assert x"}
    assert same(read(folder(**contents)), [{"text": text} for text in contents.values()])


def test_save_to_disk(read, same, tmp_path):
    rows = [{"messages": CHAT}, {"messages": [CHAT[0], {**CHAT[1], "weight": 0}, *CHAT[2:]]}]
    splits = {"train": datasets.Dataset.from_list(rows), "test": datasets.Dataset.from_list(HELD_OUT)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert same(read("set"), rows) and same(read("set/train"), rows)
    assert same(read("set", selection=Selection(for_evaluation=True)), HELD_OUT)


def test_a_data_set_on_the_hub(encoder, folder, same, tmp_path):
    """`datasets` treats a folder as it does a repository, so a folder stands in for the hub."""
    local = str(tmp_path / folder(**{"train.jsonl": lines(*ROWS), "test.jsonl": lines(*HELD_OUT)}))

    def served(function):
        def call(name, *args, **kwargs):
            if name != "owner/name":
                raise FileNotFoundError("Not on the hub")
            return function(local, *args, **kwargs, cache_dir=str(tmp_path / "downloads"))

        return call

    calls = {name: served(getattr(datasets, name)) for name in ("get_dataset_split_names", "load_dataset")}
    with mock.patch.multiple(datasets, **calls):
        corpus = Corpus(["owner/name"], encoder, 200, tmp_path / "cache")
        with pytest.raises(ValueError, match=r"owner/typo does not exist, and did not load .*Not on the hub"):
            Corpus(["owner/typo"], encoder, 200, tmp_path / "cache")
    assert same(corpus, ROWS) and "left out test" in corpus.describe()


def test_plain_text_splits(read, folder, same):
    name = folder(**{"wiki.train.tokens": "second row", "wiki.test.tokens": "held out"})
    assert same(read(name), ROWS[1:]) and same(read(name, selection=Selection(for_evaluation=True)), HELD_OUT)


def test_links_are_followed_and_pipes_refused(read, folder, same, tmp_path):
    name = folder(**{"top/a.jsonl": lines(ROWS[0]), "elsewhere/b.jsonl": lines(ROWS[1])}) + "/top"
    (tmp_path / name / "more").symlink_to("../elsewhere")
    (tmp_path / name / "self").symlink_to(".")
    assert same(read(name), ROWS)
    (tmp_path / name / "c.jsonl").symlink_to("gone")
    with pytest.raises(ValueError, match=r"c\.jsonl is a broken link"):
        read(name)
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(ValueError, match="is a pipe"):
        read("pipe.jsonl")


def test_files_that_are_not_meant_as_text(read, folder):
    assert "beside the rows: convert.py." in read(folder(**{"a.jsonl": lines(*ROWS), "convert.py": "x = 1"})).describe()
    assert "look like JSON" in read("a.jsonl.1", lines(*ROWS)).describe()
    with pytest.raises(ValueError, match="git lfs pull"):
        read("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def test_a_run_reads_no_output_and_knows_what_is_not_held_out(encoder, folder, tmp_path):
    data = tmp_path / folder(**{"a.jsonl": lines(*ROWS)})

    def both(output):
        flags = f"--data={data}", f"--eval-data={data}", f"--output-dir={output}"
        return load_corpora(parse(["--deepspeed_config=c", "--model=m", "--max-length=9", *flags]), encoder, output)

    with pytest.raises(ValueError, match="--output-dir lies in"):
        both(data / "out")
    training, evaluation = both(data / ".out")
    assert "nothing is held out" not in training.describe()
    assert "nothing is held out" in evaluation[str(data)].describe()


def test_each_of_several_paths_is_known_as_training_data(encoder, folder, tmp_path):
    data = tmp_path / folder(**{"a.jsonl": lines(ROWS[0]), "b.jsonl": lines(ROWS[1]), "c.jsonl": lines(*HELD_OUT)})
    paths = [str(data / name) for name in ("a.jsonl", "b.jsonl", "c.jsonl")]
    flags = "--data", *paths[:2], "--eval-data", *paths, f"--output-dir={tmp_path / 'out'}"
    args = parse(["--deepspeed_config=c", "--model=m", "--max-length=200", *flags])
    _, evaluation = load_corpora(args, encoder, tmp_path / "out")
    assert ["nothing is held out" in evaluation[path].describe() for path in paths] == [True, True, False]


def test_the_model_s_files_are_read_once_for_all_corpora(tmp_path):
    """For a model on the hub, each reading is a dozen requests."""
    (tmp_path / "model").mkdir()
    (tmp_path / "a.jsonl").write_text(lines({"input_ids": [1, 2, 3], "ids": [4, 5, 6]}))
    encoder = Encoder(str(tmp_path / "model"), 9)
    with mock.patch.object(model_files, "read_source_files", wraps=model_files.read_source_files) as reading:
        for source_encoder in (encoder.with_columns({"input_ids": "ids"}), encoder):
            Corpus([str(tmp_path / "a.jsonl")], source_encoder, 9, tmp_path / "cache")
        encoder.processor_checksum()
    assert reading.call_count == 1
