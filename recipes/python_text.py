"""Writes real text to train on: Python's language reference, and the code of its standard library.

The fine-tuning guide and `extend_smollm2.yaml` read these files from `runs/python_text`. Run it with:

    python recipes/python_text.py
"""

import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

FOLDER = Path("runs/python_text")
DOCUMENT_CHARACTERS = 8000  # A document of this size fills most of a row of 2,048 tokens.
HELD_OUT_DOCUMENTS = 3
# The reference's long chapters repeat its short ones. These chapters do not overlap.
CHAPTERS = ("specialnames", "compound", "formatstrings", "typesseq", "types", "debugger")


def cut_into_documents(texts):
    """Cuts each text into documents of equal size, and drops the shorter remainder."""
    documents = []
    for text in texts:
        for stop in range(DOCUMENT_CHARACTERS, len(text) + 1, DOCUMENT_CHARACTERS):
            documents.append(text[stop - DOCUMENT_CHARACTERS : stop])
    return documents


def write_documents(file_name, documents):
    lines = [json.dumps({"text": document}) + "\n" for document in documents]
    (FOLDER / file_name).write_text("".join(lines))
    print(f"{file_name}: {len(documents)} documents")


modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
sources = {
    "prose": [topics[chapter] for chapter in CHAPTERS],
    "code": [module.read_text(encoding="utf-8")[:DOCUMENT_CHARACTERS] for module in modules],
}
FOLDER.mkdir(parents=True, exist_ok=True)
for name, texts in sources.items():
    documents = cut_into_documents(texts)
    write_documents(f"{name}_train.jsonl", documents[:-HELD_OUT_DOCUMENTS])
    write_documents(f"{name}_test.jsonl", documents[-HELD_OUT_DOCUMENTS:])
