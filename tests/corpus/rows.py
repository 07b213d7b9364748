"""This module has rows for tests to read, and views of what a corpus or an encoder makes of them."""

import itertools
import json

ROWS = [{"text": "Zoë said:\n«привет» 你好 🙂\u2028ok"}, {"text": "second row"}]
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Ciao"},
]


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def everything(corpus):
    """Returns all rows of the corpus as one batch of lists."""
    return {key: value[0].tolist() for key, value in corpus.batch(range(len(corpus))).items()}


def labelled(corpus):
    """Returns the labels that are trained on. Nothing predicts a document's first token, so its label is not."""
    batch = everything(corpus)
    pairs = zip(batch["labels"], batch["position_ids"], strict=True)
    return [label for label, position in pairs if position > 0 and label != -100]


def trained(encoder, row):
    """Returns for each run of labels the ids before it, and its text."""
    runs = []
    for document in encoder.encode(row).documents:
        ids, labels = document.T.tolist()
        start = 0
        for is_labelled, run in itertools.groupby(labels, lambda label: label != -100):
            stop = start + len(list(run))
            if is_labelled:
                assert labels[start : stop - 1] == ids[start : stop - 1]  # Only the stop token may differ.
                runs.append((ids[:start], encoder.tokenizer.decode(labels[start:stop])))
            start = stop
    return runs
