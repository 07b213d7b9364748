"""With every chat template that the installed TRL ships, each answer is trained after its own prompt, or is refused."""

import copy
import itertools
import json
import re
from importlib import resources
from unittest import mock

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from deepspeed_alst.corpus import template
from deepspeed_alst.corpus.encode import Encoder
from tests.corpus.rows import trained

TEMPLATES = {
    file.name.removesuffix(".jinja"): file.read_text(encoding="utf-8")
    for file in sorted((resources.files("trl") / "chat_templates").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".jinja")
}
# These tokens end an answer and a tool call in each family, as read off its templates. Some families have a choice.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "(diffusion_gemma|gemma4)": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "(idefics|smolvlm)": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["</s>", "<|im_end|>"],
    "phi(3|4_mini)": ["<|end|>"],
    "": ["<|im_end|>"],
}
# Each family is among these templates, and together they take every branch that any template takes in rendering a
# chat. The others are mostly revisions of them, and are `extended` cases.
DISTINCT = {
    "cohere2",
    "deepseek_r1_distill_training",
    "deepseek_r1_distill_v2_training",
    "deepseekv3_v2",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "diffusion_gemma_training",
    "gemma",
    "gemma4_v10_training",
    "glm4moe",
    "glm5_3",
    "gptoss",
    "idefics2",
    "inkling",
    "laguna",
    "lfm2",
    "llama3_1",
    "llava_next",
    "mistral",
    "muse_spark",
    "nemotron_3_nano",
    "olmo3_think",
    "phi3",
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_coder",
    "smollm2",
    "smolvlm",
}
BROKEN_CALLS = "deepseek_r1_distill|deepseekv3_v3"  # These end a turn only after its second call.


def user(text):
    return {"role": "user", "content": text}


def answer(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(number, **fields):
    function = {"name": "weather", "arguments": {"city": f'Zürich "{number}" sayCity{number}', "days": 3}}
    return answer(None, tool_calls=[{"id": f"call0000{number}", "type": "function", "function": function}], **fields)


def result(number):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": f"seenResult{number}"}


def exchanges(count, reply=lambda n: answer(f"sayAnswer{n} is it.")):
    return [message for n in range(count) for message in (user(f"seenQuestion{n}?"), reply(n))]


def tool_steps(count, reasoned=0):
    """Returns `count` tool calls with their results. The first `reasoned` calls come with reasoning."""
    messages = []
    for n in range(count):
        reasoning = f"sayThought{n}" if n < reasoned else None
        messages += [call(n % 9, reasoning_content=reasoning), result(n % 9)]
    return messages


PROPERTIES = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "Ahead"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": SCHEMA}}]
# A word that starts with "say" must be trained on. One that starts with "seen" must be in the prompt and unlabelled.
CHATS = {
    "plain": exchanges(2),
    "system": [{"role": "system", "content": "seenSystem."}, *exchanges(2)],
    "long": exchanges(7),
    "weighted": exchanges(9, lambda n: answer(f"sayAnswer{n}") if n % 3 else answer(f"seenAnswer{n}", weight=0)),
    "reasoning": exchanges(2, lambda n: answer(f"sayAnswer{n}", reasoning_content=f"sayThought{n}")),
    "think tags": exchanges(2, lambda n: answer(f"<think>\nsayThought{n}\n</think>\n\nsayAnswer{n}")),
    "tools": [user("seenQuestion"), call(1), result(1), answer("sayReport"), *exchanges(1)],
    "agent": [user("seenTask"), *tool_steps(6, reasoned=3), answer("sayDone"), *exchanges(2)],
}


@pytest.fixture(scope="module")
def encoder(model_folder, tmp_path_factory):
    """Returns an encoder of a real vocabulary with the tokens of all templates added. Its only stop token is `</s>`."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    pattern = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
    marks = {
        *re.findall(pattern, "".join(TEMPLATES.values())),
        "<|assistant|>",
        "<|user|>",
        "<|system|>",
        "</assistant>",
    }
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens([AddedToken(mark, special=True, normalized=False) for mark in sorted(marks)])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    return Encoder(str(folder), len(tokenizer))


def spellings(messages):
    """Yields the ways in which a program at inference could pass these messages."""
    for parts, text_arguments, empty, parsed in itertools.product((False, True), repeat=4):
        spelled = copy.deepcopy(messages)
        for message in spelled:
            if parsed and (match := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"] or "")):
                message["reasoning_content"], message["content"] = match.groups()
            if empty:
                message["content"] = message["content"] or ""
            if parts and message["content"] is not None:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if text_arguments:
                for tool_call in message.get("tool_calls", ()):
                    function = tool_call["function"]
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        yield spelled


def renderings(tokenizer, messages, **options):
    for spelled in spellings(messages):
        try:
            yield tokenizer.apply_chat_template(spelled, tokenize=False, **options)
        except Exception:
            continue


def words(prefix, value):
    return re.findall(rf"{prefix}[A-Z][a-z]+\d*", json.dumps(value))


def check_labels(encoder, name, messages, tools, kwargs):
    """Asserts that each answer is one run of labels, with its stop token, after the tokens of its own prompt."""
    tokenizer = encoder.tokenizer
    runs = trained(encoder, {"messages": messages, "tools": tools, "chat_template_kwargs": kwargs})
    answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    assert len(runs) == len(answers)
    stops = next(stops for family, stops in STOPS.items() if re.match(family, name))
    for index in answers:
        said = words("say", messages[index])
        calls_tool = "tool_calls" in messages[index]
        ((before, text),) = [run for run in runs if said[-1] in run[1]]
        assert sorted(words("say", text.replace("\n", " "))) == sorted(said) and "seen" not in text
        assert text.count("<think>") <= text.count("</think>") <= 1, text
        assert text.endswith(tuple(stops)) and sum(map(text.count, stops)) == 1, text
        if len(stops) == 2 and not name.startswith(("olmo", "gemma4_v")):
            assert text.endswith(stops[1] if calls_tool else stops[0])
        assert text.count("\\") <= (2 if calls_tool else 0)  # Only the two quotes in a call's argument are escaped.
        if name == "diffusion_gemma_training" and messages[index - 1]["role"] == "tool":
            before = before[:-3]  # Its generation blocks leave out a header that its prompt lacks.
        prompts = renderings(tokenizer, messages[:index], tools=tools, add_generation_prompt=True, **kwargs)
        assert any(tokenizer.encode(prompt, add_special_tokens=False) == before for prompt in prompts)
        assert words("seen", messages[index - 1])[0] in tokenizer.decode(before)


def cannot_show(tokenizer, messages, tools, kwargs):
    """Returns whether some message, however it is spelled, is missing from the chat that ends with it."""
    for index, message in enumerate(messages):
        wanted = words("say", message) + words("seen", message)
        end = index + 2 if message["role"] == "system" else index + 1  # Many templates fold it into the next message.
        options = {"tools": tools, "add_generation_prompt": message["role"] != "assistant", **kwargs}
        if not any(all(word in text for word in wanted) for text in renderings(tokenizer, messages[:end], **options)):
            return True
    return False


def check_refusal(encoder, name, kind, tools, kwargs, error):
    """Asserts that a chat was refused for a good reason, and that the error says what to do."""
    assert kind not in ("plain", "long", "weighted") and "--chat-template" in str(error), kind
    has_broken_calls = tools and re.match(BROKEN_CALLS, name)
    assert has_broken_calls or cannot_show(encoder.tokenizer, CHATS[kind], tools, kwargs), f"{kind}: {error}"


@pytest.mark.parametrize(
    "name", [name if name in DISTINCT else pytest.param(name, marks=pytest.mark.extended) for name in TEMPLATES]
)
def test_template(encoder, name):
    encoder.tokenizer.chat_template = TEMPLATES[name]
    for kind, messages in CHATS.items():
        tools = TOOLS if kind in ("tools", "agent") else None
        for kwargs in ({}, {"enable_thinking": True, "thinking": True}):
            try:
                check_labels(encoder, name, messages, tools, kwargs)
            except ValueError as error:
                if not kwargs and "enable_thinking" in str(error) and kind not in ("plain", "long", "weighted"):
                    continue  # The chat is tried again as the error advises.
                check_refusal(encoder, name, kind, tools, kwargs, error)
            break


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("gptoss", answer("Hi"), "<|channel|>final<|message|>Hi<|return|>"),
        ("phi3", answer("Hi"), "Hi<|end|>"),
        ("llama3_1_v2", answer("Hi"), "Hi<|eot_id|>"),
        ("glm4moe", answer("Hi"), "\n<think></think>\nHi<|user|>"),
        ("glm5", answer("Hi"), "</think>Hi<|user|>"),
        ("qwen3_5_think", answer("Hi"), "\n</think>\n\nHi<|im_end|>"),
        ("qwen3_5_nothink", answer("Hi"), "Hi<|im_end|>"),
        ("nemotron_3_nano", answer("Hi"), "\n</think>\nHi<|im_end|>"),
        ("gemma4_v10", answer("Hi"), "Hi<turn|>"),
        ("smolvlm", answer("Hi"), " Hi<end_of_utterance>"),
        ("deepseek_r1_distill", answer("<think>\nHm\n</think>\n\nHi"), f"Hm\n</think>\n\nHi{STOPS['deepseek'][0]}"),
        ("deepseek_r1_distill", answer("Hm</think>Hi"), f"Hm\n</think>\n\nHi{STOPS['deepseek'][0]}"),
        ("deepseek_r1_distill", answer("Hi", reasoning="Hm"), f"Hm\n</think>\n\nHi{STOPS['deepseek'][0]}"),
        ("qwen3_coder", answer("Use <think> and </think>"), "Use <think> and </think><|im_end|>"),
    ],
)
def test_exact_labels(encoder, name, message, expected):
    encoder.tokenizer.chat_template = TEMPLATES[name]
    assert [text for _, text in trained(encoder, {"messages": [user("A"), message] * 2})] == [expected] * 2


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("llama3", [user("A"), call(1)], "has no tool calls"),
        ("llama3_1", [user("A"), {**call(1), "content": "Let me look"}], "leaves out this answer's text"),
        ("gptoss", [user("A"), answer(None, tool_calls=call(1)["tool_calls"] * 2)], "answer's tool calls"),
        ("llama3", [user("A"), answer("B", reasoning_content="Hm")], "no room for this answer's reasoning"),
        ("qwen3_5_nothink", [user("A"), answer("<think>Hm</think>B")], "enable_thinking"),
        ("phi3", [user("A"), answer("B"), result(1), answer("C")], "leaves out tool messages"),
        ("gemma", [user("A"), user("B"), answer("C")], r"failed \(Conversation roles must alternate"),
    ],
)
def test_nothing_is_dropped_in_silence(encoder, name, messages, message):
    encoder.tokenizer.chat_template = TEMPLATES[name]
    with pytest.raises(ValueError, match=message):
        trained(encoder, {"messages": messages})


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss", "deepseekv3_v5"])
def test_arguments_as_json_text_are_rendered_once(encoder, name):
    encoder.tokenizer.chat_template = TEMPLATES[name]
    logged = call(1)
    logged["tool_calls"][0]["function"]["arguments"] = json.dumps(logged["tool_calls"][0]["function"]["arguments"])
    ((_, text),) = trained(encoder, {"messages": [user("A"), logged]})
    assert '{"city": "Zürich \\"1\\" sayCity1", "days": 3}' in text


def test_generation_marks_narrow_an_answer(encoder):
    encoder.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %} (signed)"
        "{% generation %} {{ m.content }}{% endgeneration %}{% else %} {{ m.content }}{% endif %}<|im_end|>{% endfor %}"
    )
    runs = trained(encoder, {"messages": exchanges(6)})
    assert [text for _, text in runs] == [f" sayAnswer{n} is it.<|im_end|>" for n in range(6)]


def test_a_template_without_marks_ends_answers_with_the_end_token(encoder):
    encoder.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    assert [text for _, text in trained(encoder, {"messages": exchanges(2)})] == [
        f" sayAnswer{n} is it.</s>" for n in (0, 1)
    ]


def test_a_template_that_counts_turns_is_followed(encoder):
    """Neighbouring turns alone would give other numbers."""
    encoder.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }} {{ loop.index }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    runs = trained(encoder, {"messages": exchanges(9)})
    assert [text for _, text in runs] == [f"sayAnswer{n} is it. {2 * n + 2}<|im_end|>" for n in range(9)]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5_training", "gptoss", "phi3", "glm4moe", "gemma4"])
def test_work_is_linear_where_history_is_kept(encoder, name):
    encoder.tokenizer.chat_template = TEMPLATES[name]
    encoder.encode({"messages": exchanges(1)})  # The template's probes are not counted.
    chats = [exchanges(50)]
    if name not in ("smollm2", "phi3"):  # These two have no tool calls.
        chats.append([user("Go"), *tool_steps(50), answer("Done")])
    for messages in chats:
        with mock.patch.object(template, "render_jinja_template", wraps=template.render_jinja_template) as render:
            assert len(encoder.encode({"messages": messages}).documents) == 1
        rendered_chats = [rendering.args[0][0] for rendering in render.call_args_list]
        assert len(messages) < sum(map(len, rendered_chats)) < 12 * len(messages)
