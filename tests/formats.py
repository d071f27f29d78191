"""One conversation, put to each format through its own SDK with strict validation, and the reply in one shape."""

import base64
import json
from dataclasses import dataclass, field

from pictures import data_url


def say(text):
    """What makes the scripted model say `text`."""
    return f"say:{text.encode().hex()};"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": f"Does {name}, ไทย", "parameters": schema}


@dataclass
class Reply:
    reasoning: str | None
    text: str
    calls: list
    finish: str
    prompt: int
    output: int
    thought: int
    cached: int = field(compare=False)
    ids: list = field(compare=False)
    # The reply, as the next request's history.
    history: list = field(compare=False)


class Format:
    def __init__(self, server, stream=False, model="thinker"):
        self.server, self.stream, self.model = server, stream, model

    def ask(self, messages, extra=None, **options):
        return self.send(self.body(messages, **options), {"temperature": 0, **(extra or {})})

    def body(self, messages, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return {"model": self.model, **{k: v for k, v in self.fields(messages, **options).items() if v is not None}}

    def post(self, messages, extra=None, **options):
        body = {**self.body(messages, **options), "stream": self.stream, **(extra or {})}
        return self.server.http.post(self.path, json=body)


class Chat(Format):
    path = "/v1/chat/completions"

    def fields(self, messages, system=None, tools=(), choice=None, limit=None, effort=None, stop=None, schema=None):
        named = {"type": "function", "function": {"name": choice}}
        return {
            "messages": [{"role": "system", "content": system}] * bool(system) + messages,
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "tool_choice": choice if choice in (None, "none", "required") else named,
            "max_completion_tokens": limit,
            "reasoning_effort": effort,
            "stop": stop,
            "response_format": schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        }

    def send(self, body, extra):
        reply = self.server.openai.chat.completions.create(**body, stream=self.stream, extra_body=extra)
        chunks = list(reply) if self.stream else [reply]
        parts = [chunk.choices[0].delta if self.stream else chunk.choices[0].message for chunk in chunks]
        calls, usage = [call for part in parts for call in part.tool_calls or []], chunks[-1].usage
        assert not self.stream or [call.index for call in calls] == list(range(len(calls)))
        reasoning = "".join(part.reasoning_content or "" for part in parts) or None
        text = "".join(part.content or "" for part in parts)
        turn = {"role": "assistant", "content": text, "reasoning_content": reasoning}
        return Reply(
            reasoning,
            text,
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            {"stop": "end", "tool_calls": "calls", "length": "cut"}[chunks[-1].choices[0].finish_reason],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.completion_tokens_details.reasoning_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
            [{**turn, "tool_calls": [call.to_dict() for call in calls]}],
        )

    def text(self, text):
        return {"type": "text", "text": text}

    def image(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def file(self, data, name="a", type="application/octet-stream"):
        return {"type": "file", "file": {"filename": name, "file_data": data_url(data, type)}}

    def results(self, texts):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in texts]

    def count(self, messages, **options):
        return self.server.http.post("/v1/tokenize", json=self.body(messages, **options)).json()["count"]


class Responses(Format):
    path = "/v1/responses"

    def fields(self, messages, system=None, tools=(), choice=None, limit=None, effort=None, stop=None, schema=None):
        return {
            "input": messages,
            "instructions": system,
            "tools": [{"type": "function", **tool} for tool in tools],
            "tool_choice": choice if choice in (None, "none", "required") else {"type": "function", "name": choice},
            "max_output_tokens": limit,
            "reasoning": effort and {"effort": effort, "summary": "auto"},
            "stop": stop,
            "text": schema and {"format": {"type": "json_schema", "name": "a", "schema": schema}},
        }

    def send(self, body, extra):
        extra["stop"] = body.pop("stop", None)
        response = (
            self.follow(body, extra) if self.stream else self.server.openai.responses.create(**body, extra_body=extra)
        )
        calls, usage = [item for item in response.output if item.type == "function_call"], response.usage
        return Reply(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning") or None,
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"completed": "calls" if calls else "end", "incomplete": "cut"}[response.status],
            usage.input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.reasoning_tokens,
            usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
            [item.to_dict() for item in response.output],
        )

    def follow(self, body, extra):
        """The SDK's helper raises at an event that is out of order."""
        with self.server.openai.responses.stream(**body, extra_body=extra) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in response.output]
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        return response

    def text(self, text):
        return {"type": "input_text", "text": text}

    def image(self, url):
        return {"type": "input_image", "image_url": url, "detail": "auto"}

    def file(self, data, name="a", type="application/octet-stream"):
        return {"type": "input_file", "filename": name, "file_data": data_url(data, type)}

    def results(self, texts):
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, text in texts]

    def count(self, messages, **options):
        return self.server.openai.responses.input_tokens.count(**self.body(messages, **options)).input_tokens


class Messages(Format):
    path = "/v1/messages"

    def fields(self, messages, system=None, tools=(), choice=None, limit=None, effort=None, stop=None, schema=None):
        modes = {None: None, "none": {"type": "none"}, "required": {"type": "any"}}
        return {
            "messages": messages,
            "system": system,
            "tools": [
                {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools
            ],
            "tool_choice": modes.get(choice, {"type": "tool", "name": choice}),
            "max_tokens": limit,
            "stop_sequences": stop,
            "thinking": {"type": "disabled"} if effort == "none" else None,
            "output_config": {"effort": effort, "format": schema and {"type": "json_schema", "schema": schema}},
        }

    def send(self, body, extra):
        body = {"max_tokens": 4096, **body, "extra_body": extra}
        if self.stream:
            with self.server.anthropic.messages.stream(**body) as stream:
                message = stream.get_final_message()
        else:
            message = self.server.anthropic.messages.create(**body)
        calls, usage = [block for block in message.content if block.type == "tool_use"], message.usage
        return Reply(
            "".join(block.thinking for block in message.content if block.type == "thinking") or None,
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "end", "stop_sequence": "end", "tool_use": "calls", "max_tokens": "cut"}[message.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.output_tokens,
            usage.output_tokens_details.thinking_tokens,
            usage.cache_read_input_tokens,
            [call.id for call in calls],
            [{"role": "assistant", "content": [block.to_dict() for block in message.content]}],
        )

    text = Chat.text

    def image(self, url):
        type, _, data = url.removeprefix("data:").partition(";base64,")
        source = {"type": "base64", "media_type": type, "data": data} if data else {"type": "url", "url": url}
        return {"type": "image", "source": source}

    def file(self, data, name="a", type="application/pdf"):
        source = {"type": "base64", "media_type": type, "data": base64.b64encode(data).decode()}
        return {"type": "document", "title": name, "source": source}

    def results(self, texts):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in texts]
        return [{"role": "user", "content": blocks}]

    def count(self, messages, **options):
        return self.server.anthropic.messages.count_tokens(**self.body(messages, **options)).input_tokens


FORMATS = [Chat, Responses, Messages]
