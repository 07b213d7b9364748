"""Writes real text for `extend_smollm2.yaml`: Python's language reference, and the code of its library."""

import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

FOLDER, CHARACTERS = Path("runs/python_text"), 8000  # Each document then fills most of a row of 2,048 tokens.
HELD_OUT = 3

modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
sources = {
    # The reference's long chapters repeat its short ones, so a few that do not overlap are taken.
    "prose": [topics[name] for name in ("specialnames", "compound", "formatstrings", "typesseq", "types", "debugger")],
    "code": [path.read_text(encoding="utf-8")[:CHARACTERS] for path in modules],
}
FOLDER.mkdir(parents=True, exist_ok=True)
for name, texts in sources.items():
    parts = [text[at : at + CHARACTERS] for text in texts for at in range(0, len(text) - CHARACTERS + 1, CHARACTERS)]
    for split, documents in (("train", parts[:-HELD_OUT]), ("test", parts[-HELD_OUT:])):
        (FOLDER / f"{name}_{split}.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
        print(f"{name}_{split}.jsonl: {len(documents)} documents")
