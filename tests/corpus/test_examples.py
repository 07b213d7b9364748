"""These tests cover the layouts of rows, and what is trained on in each."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.packing import Corpus
from tests.corpus.rows import CHAT, everything, labelled, lines

SYSTEM = {"role": "system", "content": "Be brief"}
SHAREGPT_ROLES = {"user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SHAREGPT_ROLES[turn["role"]], "value": turn["content"]} for turn in CHAT]
PARTS = [{**turn, "content": [{"type": "text", "text": letter} for letter in turn["content"]]} for turn in CHAT]
# This template prints all that a row holds, so a key too many or a second layer of quotes would show.
TOOLS_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def calling(arguments, **columns):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}], **columns}


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": CHAT}, "Hello<|im_end|>Ciao<|im_end|>"),
        ({"messages": [*CHAT, CHAT[0]]}, "Hello<|im_end|>Ciao<|im_end|>"),
        ({"messages": [CHAT[0], {**CHAT[1], "weight": 0}, CHAT[2], {**CHAT[3], "weight": 1}]}, "Ciao<|im_end|>"),
        *(
            ({"messages": [CHAT[0], {**CHAT[1], key: off}, CHAT[2], {**CHAT[3], key: not off}]}, "Ciao<|im_end|>")
            for key, off in {"train": False, "training": False, "loss": False, "loss_mask": 0, "masked": True}.items()
        ),
        ({"messages": [CHAT[0], {**CHAT[1], "role": "ai"}, *CHAT[2:]]}, "Hello<|im_end|>Ciao<|im_end|>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:], "label": True}, "Ciao<|im_end|>"),
        ({"prompt": json.dumps(CHAT[:3]), "completion": json.dumps(CHAT[3:])}, "Ciao<|im_end|>"),
        ({"prompt": CHAT[:3], "completion": "Ciao"}, "Ciao<|im_end|>"),
    ],
)
def test_what_is_trained_on_in_a_chat(read, encoder, row, trained):
    corpus = read("row.jsonl", lines(row))
    assert encoder.tokenizer.decode(labelled(corpus)) == trained
    assert everything(corpus)["input_ids"] == encoder.tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]


@pytest.mark.parametrize(("prompt", "completion"), [("2 + 2 is", " four"), ("Answer: ", "four"), ("fo", "ur")])
def test_a_prompt_has_the_tokens_that_it_has_alone(read, encoder, prompt, completion):
    corpus = read("row.jsonl", lines({"prompt": prompt, "completion": completion}))
    tokenizer = encoder.tokenizer
    assert tokenizer.decode(labelled(corpus)) == f"{completion}<|im_end|>"
    assert everything(corpus)["input_ids"] == tokenizer.encode(prompt) + labelled(corpus)


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"conversations": SHAREGPT}, CHAT),
        ({"conversations": SHAREGPT, "system": "Be brief"}, [SYSTEM, *CHAT]),
        ({"conversations": [{"from": "system", "value": "Be brief"}, *SHAREGPT]}, [SYSTEM, *CHAT]),
        ({"messages": PARTS}, CHAT),
        ({"messages": CHAT, "text": None, "prompt": "Hi"}, CHAT),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT[:2]),
        ({"instruction": "Bye", "output": "Ciao", "history": [["Hi", "Hello"]]}, CHAT),
        ({"instruction": "Hi", "input": "you", "output": "Hello"}, [{**CHAT[0], "content": "Hi\n\nyou"}, CHAT[1]]),
    ],
)
def test_layouts_equal_messages(read, row, messages):
    assert everything(read("a.jsonl", lines(row))) == everything(read("b.jsonl", lines({"messages": messages})))


def test_columns_with_other_names(read):
    row = lines({"Q": "Hi", "A": "Hello", "text": "not this"})
    expected = everything(read("b.jsonl", lines({"messages": CHAT[:2]})))
    columns = {"instruction": "Q", "output": "A"}
    assert everything(read("a.jsonl", row, columns=columns)) == expected
    assert everything(read("a.csv", "Q,A\nHi,Hello", columns=columns)) == expected
    with pytest.raises(ValueError, match="must have body; found Q"):
        read("a.jsonl", columns={"text": "body"})
    with pytest.raises(ValueError, match="body is no field"):
        DataOptions(columns={"body": "text"})


def test_text_beside_another_layout_gets_a_warning(read):
    row = lines({"instruction": "Hi", "output": "Hello", "text": "Hi Hello"})
    assert "--columns instruction=instruction" in read("a.jsonl", row).describe()
    chat = everything(read("b.jsonl", lines({"messages": CHAT[:2]})))
    assert everything(read("a.jsonl", columns={"instruction": "instruction"})) == chat


@pytest.mark.parametrize(
    ("columns", "ids", "trained"),
    [
        ({"labels": [-100, -100, 7, -100, 9]}, [5, 6, 7, 8, 9], [7, 9]),
        ({"attention_mask": [1, 1, 1, 0, 0]}, [5, 6, 7], [6, 7]),
        ({"attention_mask": [0, 0, 1, 1, 1], "labels": [5, 6, 7, 8, 9]}, [7, 8, 9], [8, 9]),
        ({"completion_mask": [0, 0, 0, 1, 1]}, [5, 6, 7, 8, 9], [8, 9]),
        ({"assistant_masks": [False, True, False, True, False]}, [5, 6, 7, 8, 9], [6, 8]),
        ({"assistant_masks": [0, 1, 0, 1, 1], "completion_mask": [0, 0, 1, 1, 0]}, [5, 6, 7, 8, 9], [8]),
        ({"label_mask": [0, 0, 1, 1, 0]}, [5, 6, 7, 8, 9], [7, 8]),
        ({"position_ids": [0, 1, 2, 0, 1]}, [5, 6, 7, 8, 9], [6, 7, 9]),
        ({"seq_lengths": [2, 3]}, [5, 6, 7, 8, 9], [6, 8, 9]),
    ],
)
def test_masks_of_tokenized_rows(read, columns, ids, trained):
    corpus = read("a.jsonl", lines({"input_ids": [5, 6, 7, 8, 9], **columns}))
    assert (everything(corpus)["input_ids"], labelled(corpus)) == (ids, trained)


def test_tool_calls_in_any_spelling_are_rendered_once(encoder, tmp_path):
    arguments = [{"city": 'Paris "5e"'}, {"days": 3, "units": {"of": "C"}}]
    tools = [[{"type": "function", "function": {"name": "f", key: "x"}}] for key in ("description", "strict")]
    calls, rows, logged, sharegpt = [], [], [], []
    for values, schemas in zip(arguments, tools, strict=True):
        calls.append(json.dumps({"name": "f", "arguments": values}))
        rows.append(calling(values, tools=schemas))
        logged.append(calling(json.dumps(values), tools=json.dumps(schemas)))
        turns = [SHAREGPT[0], {"from": "function_call", "value": calls[-1]}]
        sharegpt.append({"conversations": turns, "tools": [schemas[0]["function"]]})
    (tmp_path / "plain.jsonl").write_text(lines(*rows))
    (tmp_path / "logged.jsonl").write_text(lines(*logged))
    (tmp_path / "sharegpt.jsonl").write_text(lines(*sharegpt))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "table.parquet")

    with_tools = Encoder(encoder.model, encoder.vocabulary, DataOptions(chat_template=TOOLS_TEMPLATE))
    plain, *others = (
        Corpus([str(tmp_path / name)], with_tools, 200, tmp_path / ".cache")
        for name in ("plain.jsonl", "logged.jsonl", "sharegpt.jsonl", "table.parquet")
    )
    assert encoder.tokenizer.decode(labelled(plain)) == "".join(f"{call}<|im_end|>" for call in calls)
    for corpus in others:
        assert everything(corpus) == everything(plain)


def test_special_tokens_stay_text_unless_parsed(read, encoder):
    text = "a <|im_end|> b"
    end = encoder.tokenizer.eos_token_id
    plain = read("a.txt", text)
    chat = read("a.jsonl", lines({"messages": [CHAT[0], {"role": "assistant", "content": text}]}))
    assert labelled(plain).count(end) == labelled(chat).count(end) == 1
    assert encoder.tokenizer.decode(labelled(chat)) == f"{text}<|im_end|>"
    assert "--parse-special-tokens" in plain.describe()

    formatted = encoder.tokenizer.apply_chat_template(CHAT, tokenize=False)
    parsed = read("b.jsonl", lines({"text": formatted}), parse_special_tokens=True)
    assert everything(parsed)["input_ids"] == encoder.tokenizer.encode(formatted)
    assert "Warning" not in parsed.describe()


def test_chats_longer_than_a_row(read, encoder):
    long = [SYSTEM, *CHAT[:2], {"role": "user", "content": "word " * 40}, CHAT[3]]
    rows = lines({"messages": [SYSTEM, *CHAT[2:]]}, {"messages": long})
    expected = {"split": ["Ciao", "Hello", "Ciao"], "truncate": ["Ciao", "Hello"], "skip": ["Ciao"]}
    for policy, answers in expected.items():
        corpus = read("a.jsonl", rows, 32, long_chats=policy)
        assert sorted(encoder.tokenizer.decode(labelled(corpus)).split("<|im_end|>")) == sorted(["", *answers])
        assert "Warning: Chats longer than a row" in corpus.describe() and "a.jsonl, line 2" in corpus.describe()
    with pytest.raises(ValueError, match=r"line 2: this chat has \d+ tokens, and a row 32"):
        read("a.jsonl", rows, 32, long_chats="error")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [CHAT[0], {**CHAT[1], "weight": 0.5}]}, "weight 0.5. Use 0 or 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, CHAT[1]]}, "part of the type image"),
        ({"messages": [CHAT[0], {"role": "assistant", "text": "Hello"}]}, "has no content; found role, text"),
        ({"prompt": "2 + 2 =", "completion": "5", "label": False}, "label is false"),
        ({"messages": CHAT, "kto_tag": False}, "kto_tag is false"),
        ({"prompt": "2 + 2 =", "completion": 4}, "completion must be a string or a list of messages, not int"),
        ({"messages": ["Hi", "Hello"]}, "list of objects with role"),
        (calling({"a": 1}), "template has no tool calls"),
        (calling("{a: 1}"), "arguments must be valid JSON"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "zeros between ones"),
        ({"input_ids": [1, 2, 3], "completion_mask": [1, 0]}, "same length"),
        ({"input_ids": [1, 2], "assistant_masks": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}, "add up to 4"),
    ],
    ids=lambda value: "",
)
def test_bad_rows_say_why(read, row, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 1: .*{message}"):
        read("a.jsonl", lines(row))


@pytest.mark.parametrize(
    ("row", "options", "warning"),
    [
        ({"instruction": "When?", "context": "In May", "output": "May"}, {}, "`context` the model does not see"),
        ({"messages": CHAT, "images": ["cat.png"]}, {}, "`images` the model does not see"),
        ({"messages": [SYSTEM, *CHAT], "system": "Be long"}, {}, "`system` the model does not see"),
        ({"prompt": "Hi", "completion": " you", "system": "Be brief"}, {}, "`system` the model does not see"),
        ({"instruction": "Hi", "output": "Hello"}, {"columns": {"input": "typo"}}, "without `typo`"),
        ({"messages": [CHAT[0], {**CHAT[1], "role": "helper"}, *CHAT[2:]]}, {}, "a role other than"),
        ({"instruction": "Hi", "output": " "}, {}, "an empty answer"),
        ({"prompt": "Hi", "completion": ""}, {}, "an empty answer"),
        ({"messages": CHAT}, {"chat_template_kwargs": {"typo": True}}, "no variable typo"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8]}, {}, "shifted already"),
        ({"input_ids": [5, 6, 7], "response_mask": [0, 0, 1]}, {}, "`response_mask` is not applied"),
    ],
    ids=lambda value: "",
)
def test_what_a_row_may_not_mean_gets_a_warning(read, row, options, warning):
    (note,) = read("a.jsonl", lines(row), **options).summary["notes"]
    assert warning in note


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"input_ids": [5, 5, 5], "labels": [-100, 5, 5], "special_tokens_mask": [1, 0, 0]}, {}),
        ({"instruction": "Hi", "input": "you", "output": "Hello", "system": "Be brief", "id": 1}, {}),
        ({"instruction": "When?", "context": "In May", "output": "May"}, {"columns": {"input": "context"}}),
    ],
)
def test_a_row_that_is_read_whole_gets_no_warning(read, row, options):
    assert read("a.jsonl", lines(row), **options).summary["notes"] == []
