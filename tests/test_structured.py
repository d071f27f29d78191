"""Structured output: on a scripted model, and on random ones that would write anything."""

import json
from enum import StrEnum

import anthropic
import jsonschema
import openai
import pytest
from formats import FORMATS, Chat, call, say, tool
from harness import FIXTURES, user
from pydantic import BaseModel, Field

ORDER = {
    "type": "object",
    "properties": {
        "ชื่อ": {"type": "string", "maxLength": 8},
        "count": {"type": "integer", "minimum": 3, "exclusiveMaximum": 90, "multipleOf": 3},
        "day": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": ["é", "<|im_end|>", None]}, "minItems": 1, "maxItems": 3},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["ชื่อ", "count", "day", "tags"],
}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


@pytest.mark.parametrize("format", FORMATS)
def test_random_models_write_only_what_fits(tiny, format):
    for seed in range(8):
        api, extra = (
            format(tiny, stream=seed % 2 == 1, model="Tiny"),
            {"seed": seed, "temperature": 1, "ignore_eos": True},
        )
        answer = api.ask("Hi", schema=ORDER, stop=['"'], extra=extra)
        [(_, arguments)] = api.ask("Hi", tools=[{**tool("f"), "parameters": ORDER}], choice="f", extra=extra).calls
        assert (answer.finish, answer.reasoning) == ("end", None)
        for value in json.loads(answer.text), arguments:
            jsonschema.validate(value, ORDER, format_checker=jsonschema.FormatChecker())
            assert list(value) == [key for key in ORDER["properties"] if key in value]


@pytest.mark.parametrize("token", "ĠĊ7", ids=["space", "newline", "digit"])
def test_whitespace_and_digits_cannot_run_on(tiny, token):
    bias = {json.loads((FIXTURES / "tokenizer/tokenizer.json").read_text())["model"]["vocab"][token]: 100}
    reply = Chat(tiny, model="Tiny").ask("Hi", schema={"type": "number"}, limit=200, extra={"logit_bias": bias})
    assert reply.finish == "end" and len(reply.text) < 70


def test_forced_tokens_keep_the_models_logprobs_and_change_no_answer(tiny):
    form = {"type": "json_schema", "json_schema": {"schema": ORDER}}
    plain, scored = (
        tiny.chat(response_format=form, max_tokens=500, seed=1, logprobs=asked)["choices"][0] for asked in (False, True)
    )
    scores = scored["logprobs"]["content"]
    assert plain["message"] == scored["message"] and scores[0]["token"] == "{" and scores[0]["logprob"] < -0.1
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == plain["message"]["content"]


def test_the_answer_is_compact_and_has_no_reasoning(api):
    reply = api.ask(say("[1,2]"), schema=UNIQUE, effort="high")
    assert (reply.text, reply.reasoning, reply.thought) == ("[1,2]", None, 0)


def test_a_schema_leaves_room_for_a_call(api):
    assert api.ask(say(call("ping")), schema=UNIQUE, tools=[tool("ping")]).calls == [("ping", {})]
    assert api.ask(say("[3]"), schema=UNIQUE, tools=[tool("ping")]).text == "[3]"


def test_an_answer_that_no_grammar_could_hold_is_checked(api):
    with pytest.raises((openai.APIError, anthropic.APIError), match="uniqueItems"):
        api.ask(say("[1,1]"), schema=UNIQUE)
    response = api.post(say("[1,1]"), schema=UNIQUE)
    assert response.status_code == (200 if api.stream else 400) and '"schema_enforcement_failed"' in response.text


def test_a_lenient_schema_is_not_checked(scripted):
    form = {"type": "json_schema", "json_schema": {"schema": UNIQUE, "strict": False}}
    assert scripted.text(messages=user(say("[1,1]")), response_format=form) == "[1,1]"


def monster():
    schema = {"type": "string"}
    for _ in range(16):
        schema = {"allOf": [schema, schema]}
    return schema


@pytest.mark.parametrize(
    "schema, place",
    [
        ({"properties": {"a": {"type": "string", "pattern": "("}}}, "/properties/a"),
        ({"properties": {"a": {"$ref": "#/$defs/none"}}}, "$defs/none"),
        ({"type": "object", "required": ["a"], "properties": {"a": False}}, "a"),
        (monster(), "is over"),
    ],
    ids=["pattern", "reference", "unsatisfiable", "monster"],
)
def test_a_broken_schema_is_refused_before_anything_runs(api, schema, place):
    for options in {"schema": schema}, {"tools": [{**tool("broken"), "parameters": schema}]}:
        response = api.post("Hi", **options)
        assert response.status_code == 400 and place in response.json()["error"]["message"]
    assert "`broken`" in response.text


def test_a_hundred_kilobytes_of_tools(scripted):
    text = {"type": "string", "maxLength": 524288, "description": "Documentation " * 32}
    number = {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991}
    tools = [tool(f"tool_{n}", **{f"text_{n}": text, "number": number, "other": text}) for n in range(100)]
    arguments = {"text_42": "a", "number": 7, "other": ""}
    assert Chat(scripted).ask(say(call("tool_42", **arguments)), tools=tools).calls == [("tool_42", arguments)]


@pytest.mark.parametrize("format", FORMATS)
def test_cards_gate_the_formats(scripted, format):
    def refusal(model):
        api = format(scripted, model=model)
        requests = [([], {}), ("Hi", {"max_tokens": 0}), (user([api.image("data:image/png;base64,a")]), {})]
        (message,) = {api.post(*request, schema=UNIQUE).json()["error"]["message"] for request in requests}
        return message

    assert refusal("prose") == "prose does not accept response_format"
    assert refusal("objects") == "objects does not accept response_format json_schema; use json_object"
    assert scripted.text(model="objects", messages=user(say("{}")), response_format={"type": "json_object"}) == "{}"
    assert scripted.post(model="prose", response_format={"type": "json_object"}).status_code == 400


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large"


class Part(BaseModel):
    size: Size
    weight: float | None = Field(None, ge=0, le=99)
    spare: "Part | None" = None


class Machine(BaseModel):
    is_new: bool
    main_part: Part


def test_the_sdks_parse_into_pydantic_models(scripted):
    machine = Machine(is_new=True, main_part=Part(size="small", weight=3.5, spare=Part(size="large")))
    ask, client = user(say(machine.model_dump_json())), scripted.openai
    chat = client.chat.completions.parse(model="plain", messages=ask, response_format=Machine)
    response = client.responses.parse(model="plain", input=ask, text_format=Machine)
    message = scripted.anthropic.messages.parse(model="plain", max_tokens=99, messages=ask, output_format=Machine)
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == machine
