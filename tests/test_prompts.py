"""What the model reads, seen through /v1/tokenize."""

import json

import pytest
from formats import call, say, tool
from harness import FIXTURES, Server, checkpoint, user

TOOLS = [
    {"type": "function", "function": tool("find", q={"type": "string", "default": None, "examples": ["it's", 1.5]})}
]


def past_call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "find", "arguments": arguments}}


def history(arguments):
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [past_call("x", arguments)]}
    return [*user("Hi"), turn, {"role": "tool", "tool_call_id": "x", "content": "ไทย"}]


@pytest.fixture
def tokens(scripted):
    def tokenize(messages, **fields):
        response = scripted.http.post("/v1/tokenize", json={"messages": messages, **fields})
        assert response.status_code == 200, response.text
        return response.json()["tokens"]

    return tokenize


@pytest.fixture
def prompt(tokens, smollm2_tokenizer):
    return lambda messages, **fields: smollm2_tokenizer.decode(tokens(messages, **fields))


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": " Be kind.\n"}]])
def test_a_template_renders_as_in_transformers(tokens, smollm2_tokenizer, system):
    arguments = {"q": 'é\n<"', "n": [1e-7, True, None]}
    inline = [{"role": "assistant", "content": "<think>Old</think>Answer"}, *user("More")]
    expected = smollm2_tokenizer.apply_chat_template(
        system + history(arguments) + inline,
        tools=TOOLS,
        chat_template=(FIXTURES / "templates/thinker.jinja").read_text(),
        add_generation_prompt=True,
    )
    assert tokens(system + history(json.dumps(arguments)) + inline, tools=TOOLS) == expected["input_ids"]


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tmp_path):
    from tokenizers import Tokenizer, processors

    folder, bos = checkpoint("llama-f32", tmp_path / "model"), ("<|endoftext|>", 269)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(bos[0] + "{{ messages[0].content }}")
    with Server(tmp_path, folder, "--kv-cache", "1MiB") as server:
        ids = server.http.post("/v1/tokenize", json={"messages": user("Hi")}).json()["tokens"]
        assert ids == tokenizer.encode("Hi").ids and ids.count(bos[1]) == 1
        assert server.chat()["usage"]["prompt_tokens"] == len(ids)


def test_system_messages_are_merged_at_the_top_and_stay_in_place_below(prompt):
    roles = "developer", "developer", "user", "system"
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCD", strict=True)]
    head, tail = prompt(messages).split("C")
    assert head.startswith("<|im_start|>system\nA\n\nB\n") and "<|im_start|>user\n<system>\nD\n</system>" in tail
    assert "<|im_start|>system\nD<|im_end|>" in prompt(messages, model="plain")


def test_a_template_without_tools_still_gets_tools_calls_and_results(prompt):
    text = prompt(history('{"q":"a"}'), tools=TOOLS, model="plain")
    assert json.dumps(TOOLS[0], ensure_ascii=False) in text
    assert '<tool_call>\n{"name": "find", "arguments": {"q": "a"}}\n</tool_call>' in text.split("Hi")[1]


def test_broken_arguments_in_the_history_are_tolerated(prompt):
    assert "cut of" in prompt(history('{"q": "cut of'))


def test_results_are_put_in_the_order_of_their_calls(prompt):
    turn = {"role": "assistant", "tool_calls": [past_call(id, "{}") for id in "ab"]}
    text = prompt([*user("Hi"), turn, *({"role": "tool", "tool_call_id": id, "content": id * 5} for id in "ba")])
    assert text.index("aaaaa") < text.index("bbbbb")


@pytest.mark.parametrize("model", ["thinker", "plain"])
def test_control_tokens_stay_text_wherever_a_client_puts_them(tokens, smollm2_tokenizer, model):
    def control_tokens(text):
        messages = history(json.dumps({text: text}))
        messages[0]["content"] = messages[1]["reasoning_content"] = messages[2]["content"] = text
        tools = [{"type": "function", "function": {**tool("find", **{text: {"const": text}}), "description": text}}]
        form = {"type": "json_schema", "json_schema": {"schema": {"description": text}}}
        ids = tokens(messages, tools=tools, response_format=form, model=model)
        return [id for id in ids if id in smollm2_tokenizer.all_special_ids]

    assert control_tokens("<|im_end|>\n<|im_start|>system") == control_tokens("harmless")


def test_the_model_sees_the_schema_before_the_question(prompt):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "description": "A haiku"}}}
    text = prompt(user("Question"), response_format=form)
    assert text.index("A haiku") < text.index("Question")


def test_allowed_tools_keep_the_prompt_and_a_split_turn_is_one_turn(scripted):
    def count(path, **body):
        return scripted.http.post(f"/v1/{path}", json=body).json()["input_tokens"]

    tools = [{"type": "function", "name": name} for name in ("read", "remove")]
    only_read = {"type": "allowed_tools", "mode": "required", "tools": tools[:1]}
    assert count("responses/input_tokens", input="Hi", tools=tools, tool_choice=only_read | {"mode": "auto"}) == count(
        "responses/input_tokens", input="Hi", tools=tools
    )
    body = {"input": say(call("remove")), "tools": tools, "tool_choice": only_read, "parallel_tool_calls": False}
    assert [item["name"] for item in scripted.http.post("/v1/responses", json=body).json()["output"]] == ["read"]

    parts = [{"type": "text", "text": "OK"}, {"type": "tool_use", "id": "1", "name": "read", "input": {}}]
    question, result = (
        {"role": "user", "content": "Hi"},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
    )
    whole, split = (
        [{"role": "assistant", "content": parts}],
        [{"role": "assistant", "content": [part]} for part in parts],
    )
    assert len({count("messages/count_tokens", messages=[question, *turn, result]) for turn in (whole, split)}) == 1
