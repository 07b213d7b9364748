"""The guides run as they are written, on a tiny model, and the manual's links lead somewhere."""

import inspect
import json
import math
import re
import shlex
import textwrap

import pytest

from tests.commands import evaluations
from tests.harness import ROOT
from tests.launching import assert_loss_falls, loss_on_text, make_clone, printed_losses, printing_in, run_command

GUIDES = ROOT / "docs/guides"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block that follows "Save this as `name`:" is a file. Any other block is run, unless it shows output.
BLOCK = re.compile(r"(?:Save this as `(?P<file>\S+)`:\n\n)?```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)
# These flags follow those of a guide's training command, and so replace its sizes.
SMALL_SIZES = ["--max-length=96", "--steps=2", '--config-overrides={"max_position_embeddings": 48}']


def follow(guide, ranks, clone):
    """Follows a guide from after its install up to its section on GPUs, and returns what each step prints."""
    steps = (GUIDES / guide).read_text().split("\n## On GPUs\n")[0]
    outputs = []
    for block in BLOCK.finditer(steps):
        if block["file"]:
            (clone / block["file"]).write_text(block["code"])
        elif block["language"] == "python":
            with printing_in(clone) as output:
                exec(block["code"], {})
            outputs.append(output.getvalue())
        elif block["language"] == "bash" and not block["code"].startswith("pip install"):
            outputs.append(run_command(ranks, clone, command_words(block["code"])))
            shorten_documents(clone / "runs/python_text")
    return outputs


def command_words(code):
    # The ranks of a pool have one thread already.
    words = shlex.split(code.replace("\\\n", " ").removeprefix("OMP_NUM_THREADS=1 "))
    if "deepspeed_alst.train" in words:
        words += SMALL_SIZES
    return words


def shorten_documents(folder):
    """Cuts the data that a guide has written to a size that the tiny model evaluates in a moment."""
    for path in folder.glob("*.jsonl"):
        texts = [json.loads(line)["text"] for line in path.read_text().splitlines()[:3]]
        path.write_text("".join(json.dumps({"text": text[:500]}) + "\n" for text in texts))


@pytest.fixture
def clone(tmp_path, model_folder):
    return make_clone(tmp_path, model_folder)


def test_every_guide_has_a_case():
    for guide in GUIDES.iterdir():
        assert f"test_{guide.stem}_guide" in globals()


def test_fine_tune_guide(ranks, clone):
    _, preview, training, generated, extension = follow("fine_tune.md", ranks, clone)
    assert "⟦" in preview
    assert "Saved runs/fine_tune/final" in training
    assert generated.startswith('The "while" statement')
    assert "Needles found" in extension
    for run in ("fine_tune", "extend_smollm2"):
        before, after = evaluations(clone / "runs" / run).values()
        assert after["eval_loss"] < before["eval_loss"]
    config = json.loads((clone / "runs/extend_smollm2/final/config.json").read_text())
    assert config["max_position_embeddings"] == 96


def test_own_loop_guide(ranks, clone, model_folder):
    loop, generated, trainer = follow("own_loop.md", ranks, clone)
    assert_loss_falls(loop, steps=4)
    assert generated.startswith("def dedent(text):")
    assert_loss_falls(trainer, steps=4)
    text = inspect.getsource(textwrap.dedent)
    for run in ("my_loop", "my_trainer"):
        assert loss_on_text(clone / "runs" / run, text) < loss_on_text(model_folder, text)


def test_post_train_guide(ranks, clone, model_folder):
    loop, generated, trainer = follow("post_train.md", ranks, clone)
    for output in (loop, trainer):
        assert_loss_falls(output, steps=4)
        assert printed_losses(output)[0] == pytest.approx(math.log(2), abs=1e-4)
    assert generated.count("generated_text") == 2

    pair = json.loads((clone / "pairs.jsonl").read_text().splitlines()[0])
    rejected = pair["prompt"] + pair["rejected"]
    for run in ("my_dpo", "my_trl"):
        assert loss_on_text(clone / "runs" / run, rejected) > loss_on_text(model_folder, rejected)


def anchors(page):
    """Returns the anchor that GitHub gives each heading of a page."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
            file, _, anchor = link.partition("#")
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
