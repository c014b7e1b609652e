"""What a chat's template is given, against transformers' `apply_chat_template`."""

import json

import pytest
import transformers

from hloflow.runtime import load
from hloflow.runtime.generate import context
from hloflow.spec.errors import InputError

TEMPLATE = "chat_template.jinja"
START = "{% if add_generation_prompt %}[A]{% endif %}"
PRINTS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}" + START
ADDS = "{% for m in messages %}{{ '[' + m.role + ']' + m.content + '</s>' }}{% endfor %}" + START
TRIMS = PRINTS.replace("m.content", "m.content | trim")
ONLY_PARTS = PRINTS.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }};{% endfor %}")
USERS_PARTS = PRINTS.replace("m.content", "m.content[0].text if m.role == 'user' else m.content")
FULL = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}{% endif %}{% endfor %}"
    f"{START}{{% if enable_thinking is false %}}(done){{% endif %}}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < b"}}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello. "},
    {"role": "user", "content": "Why?"},
]


def in_parts(chat, roles=("system", "user", "assistant")):
    return [
        {**m, "content": [{"type": "text", "text": m["content"]}]} if m["role"] in roles else m
        for m in chat
    ]


@pytest.fixture(scope="module")
def tokenizer(long_source):
    return transformers.AutoTokenizer.from_pretrained(long_source)


@pytest.fixture
def theirs(tokenizer):
    def ids(chat, template, **more):
        more.setdefault("add_generation_prompt", not more.get("continue_final_message"))
        return tokenizer.apply_chat_template(chat, chat_template=template, **more)["input_ids"]

    return ids


class Started(BaseException):
    """Holds the prompt that the model was about to read."""


@pytest.fixture
def ours(long_bundle, hloflow, carrying, monkeypatch, tmp_path):
    """The ids that the command gives the model, or else how the command ended."""

    def taking(_, prompts, *calls, **how):
        raise Started(list(prompts[0]))

    def ids(saved, template, *words):
        carrying({TEMPLATE: template})
        text = saved if isinstance(saved, str) else json.dumps(saved)
        (tmp_path / "chat.json").write_text(text)
        try:
            return hloflow("generate", long_bundle, "--messages", tmp_path / "chat.json", *words)
        except Started as started:
            return started.args[0]

    monkeypatch.setattr(context.Context, "taking", taking)
    return ids


@pytest.mark.parametrize("given", [CHAT, in_parts(CHAT), in_parts(CHAT, ["system"])])
@pytest.mark.parametrize(
    ("template", "taken"),
    [
        (PRINTS, CHAT),
        (ADDS, CHAT),
        (TRIMS, CHAT),
        (ONLY_PARTS, in_parts(CHAT)),
        (USERS_PARTS, in_parts(CHAT, ["user"])),
    ],
    ids=["prints", "adds", "trims", "only parts", "user's parts"],
)
def test_a_text_and_a_list_of_text_parts_are_the_same(ours, theirs, given, template, taken):
    assert ours(given, template) == theirs(taken, template)


@pytest.mark.parametrize("template", [ADDS, TRIMS, ONLY_PARTS], ids=["adds", "trims", "parts"])
def test_a_last_message_of_the_assistants_is_continued(ours, theirs, template):
    taken = in_parts(CHAT[:3]) if template == ONLY_PARTS else CHAT[:3]
    assert ours(CHAT[:3], template) == theirs(taken, template, continue_final_message=True)
    new_turn = ours(CHAT[:3], template, "--set", "continue_final_message=false")
    assert new_turn == theirs(taken, template)


def test_tools_documents_and_variables_reach_the_template(ours, theirs, long_bundle):
    chat = [
        {"role": "user", "content": "1+1", "tool_calls": None},
        {"role": "assistant", "content": None, "reasoning": "So.", "tool_calls": TOOLS},
        {"role": "tool", "content": "2"},
    ]
    more = {"tools": TOOLS, "documents": [{"text": "sums"}]}
    expected = theirs(chat, FULL, **more, enable_thinking=False)
    request = {"model": "m", "messages": chat, **more}
    assert ours(request | {"chat_template_kwargs": {"enable_thinking": False}}, FULL) == expected
    assert ours(request, FULL, "--set", "enable_thinking=False") == expected
    with pytest.raises(Started) as started:
        list(load(long_bundle).generate(chat, **more, enable_thinking=False))
    assert started.value.args[0] == expected


def test_tools_choose_the_template_that_is_named_for_them(ours, theirs, carrying):
    named = [{"name": "default", "template": ADDS}, {"name": "tool_use", "template": FULL}]
    carrying({"tokenizer_config.json": {"chat_template": named}})
    assert ours({"messages": CHAT, "tools": TOOLS}, ADDS) == theirs(CHAT, FULL, tools=TOOLS)
    assert ours(CHAT, ADDS) == theirs(CHAT, ADDS)


def asking(*parts, **more):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}], **more}]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (asking({"type": "image"}), "message 1 has a part of type image"),
        (asking({"type": "image_url", "image_url": {"url": "a.png"}}), "type image_url"),
        (asking({"type": "input_audio", "input_audio": {}}), "type input_audio"),
        (asking({"video": "a.mp4"}), "the key video"),
        (asking(images=["a.png"]), "the key images"),
        (asking({"type": "text", "content": "a"}), "a part with no text"),
        ({"messages": CHAT, "tools": TOOLS}, "tools isn't a generation setting"),
        ({"messages": CHAT, "tools": TOOLS[0]}, "tools must be a list"),
        ({"messages": CHAT, "enable_thinking": "no"}, "Write true or false"),
        ({"messages": CHAT, "frequency_penalty": 1}, "frequency_penalty isn't"),
        ('[{"role": "user", "content": "a", "content": "b"}]', "gives content twice"),
        ([*CHAT, {"role": "assistant", "tool_calls": TOOLS}], "can't be continued"),
    ],
)
def test_what_the_model_would_never_see_is_refused(ours, saved, message):
    outcome = ours(saved, ONLY_PARTS)
    assert outcome.code == 2 and message in outcome.err


def test_the_token_that_stands_for_an_image_is_refused(long_bundle, tokenizer, carrying):
    carrying({"config.json": {"image_token_id": tokenizer.convert_tokens_to_ids("#")}})
    with pytest.raises(InputError, match="the model's image input"):
        load(long_bundle).generate("# What is this?")


def test_settings_beside_the_messages_apply_unless_a_flag_overrides_them(
    long_bundle, hloflow, tmp_path
):
    (tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT, "max_tokens": 3}))
    words = "generate", long_bundle, "--messages", tmp_path / "chat.json", "--json"
    assert len(hloflow(*words).json["tokens"]) == 3
    assert len(hloflow(*words, "--max-new-tokens", 2).json["tokens"]) == 2
