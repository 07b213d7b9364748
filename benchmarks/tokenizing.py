"""Times building a corpus, from file to packed rows, beside the tokenizer's own batch call on the same data."""

import itertools
import json
import math
import multiprocessing
import random
import resource
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import print_header, print_row
from resident_memory import process_memory, reset_peak_resident_size

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
CHARACTERS = 20_000_000


def source_text():
    """Returns text from Python's standard library, which is code and prose that every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(errors="ignore") for file in files)
    return (text * (CHARACTERS // len(text) + 1))[:CHARACTERS]


def cut(text, size):
    """Yields pieces of the text whose random lengths average `size`."""
    generator = random.Random(0)
    start = 0
    while start < len(text):
        stop = start + generator.randint(size // 2, size * 3 // 2)
        yield text[start:stop].strip() or "."
        start = stop


def chats(text, turns, size):
    """Returns the text as chats of `turns` messages, each of about `size` characters."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": piece} for piece in cut(text, size)]
    return [{"messages": messages[start : start + turns]} for start in range(0, len(messages) - turns + 1, turns)]


def seconds(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def build(path, encoder):
    with tempfile.TemporaryDirectory() as cache:
        Corpus([str(path)], encoder, 1 << 20, Path(cache))


def peak_growth(path):
    """Returns how many bytes building a corpus adds to this process, or to the largest of its workers."""
    encoder = Encoder(MODEL, VOCABULARY)
    encoder.encode({"text": "warm"})
    reset_peak_resident_size()
    before = process_memory("VmRSS")
    build(path, encoder)
    largest_worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return max(process_memory("VmHWM"), largest_worker) - before


def measure_speed(text, path):
    """Returns our time over the tokenizer's, for each kind of row."""
    encoder = Encoder(MODEL, VOCABULARY)
    cases = {
        "Texts of 200 characters": [{"text": piece} for piece in cut(text, 200)],
        "Texts of 20,000": [{"text": piece} for piece in cut(text, 20_000)],
        "Chats of 4 messages of 500": chats(text, 4, 500),
        "Chats of 40 messages of 500": chats(text, 40, 500),
        "Chats of 4,000 messages of 500": chats(text, 4000, 500),
    }
    print_header("Rows", "Ours, MB/s", "Time over the tokenizer's")
    ratios = {}
    for name, rows in cases.items():
        path.write_text("\n".join(map(json.dumps, rows)))
        batch = [row.get("text") or row["messages"] for row in rows]
        tokenize = encoder.tokenizer if "text" in rows[0] else encoder.tokenizer.apply_chat_template
        ours = theirs = math.inf
        for _ in range(3):
            ours = min(ours, seconds(build, path, encoder))
            theirs = min(theirs, seconds(tokenize, batch))
        ratios[name] = ours / theirs
        print_row(name, f"{len(text) / ours / 1e6:.1f}", f"{ratios[name]:.2f}")
    return ratios


def measure_memory(text, path):
    """Returns the bytes of memory for each byte of a file with one long line, for each kind of row."""
    question = {"role": "user", "content": text}
    rows = {
        "A text": {"text": text},
        "A chat of 39,000 messages": chats(text, 39_000, 500)[0],
        "A chat with one long question": {"messages": [question, {"role": "assistant", "content": "Yes"}]},
        "The same with an emoji": {"messages": [question, {"role": "assistant", "content": "🙂"}]},
    }
    print_header("One line of 20 MB", "Bytes of memory a byte")
    ratios = {}
    for name, row in rows.items():
        path.write_text(json.dumps(row, ensure_ascii=False))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ratios[name] = pool.submit(peak_growth, path).result() / path.stat().st_size
        print_row(name, f"{ratios[name]:.1f}")
    return ratios


def tokenizing(args):
    text = source_text()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        return measure_speed(text[: CHARACTERS // 2], path) | measure_memory(text, path)
