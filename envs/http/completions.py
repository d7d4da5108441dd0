"""OpenAI's chat completions: a request read as chat messages, and an action written as its answer."""

import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from ..checks import LONGEST_TEXT
from ..contract import Action, Message
from ..messages import normalised
from .serving import Content

_Choice = Annotated[str, Field(max_length=LONGEST_TEXT)]
_Text = Annotated[_Choice, Field(min_length=1)]


class _Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: dict[str, Any]


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, given: Any) -> Any:
        """A client may send an empty reply back without its `content`."""
        whole = given | {"content": ""} if isinstance(given, dict) and given.get("content") is None else given
        return normalised([whole])[0]


class ChatRequest(BaseModel):
    """What is read of a request. Temperature and the like are not: training needs the run's own."""

    messages: list[_Message] = Field(min_length=1)
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[_Text] | _Text | None = None
    n: Literal[1] | None = None
    response_format: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    choices: list[_Choice] | None = Field(default=None, min_length=1)
    choices_after: _Text | None = None

    @field_validator("response_format")
    @classmethod
    def _refuse_schemas(cls, wanted: dict[str, Any] | None) -> dict[str, Any] | None:
        if wanted and wanted.get("type") == "json_schema":
            raise ValueError("a schema is not enforced: put it in the prompt, or in a tool")
        return wanted

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools or []

    def chat(self) -> list[Message]:
        """The messages as chat templates take them."""
        messages = normalised([given.model_dump(exclude_none=True) for given in self.messages])
        return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]

    def steering(self) -> dict[str, Any]:
        """The `info` that makes the agent's next turn an answer to this request."""
        info = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop_sequences": self.stops,
            "choices": self.choices,
            "choices_after": self.choices_after,
        }
        return {key: value for key, value in info.items() if value}

    def reply(self, action: Action) -> Message:
        """The action as the client gets it. A call that could not be parsed stays in the text."""
        calls = () if any(call.error for call in action.tool_calls) else action.tool_calls
        text = action.said if calls and action.said is not None else str(action)
        for stop in self.stops if action.stop == "stop_sequence" else ():
            text = text.partition(stop)[0]
        message: Message = {"role": "assistant", "content": (text or None) if calls else text}
        if action.reasoning:
            message["reasoning_content"] = action.reasoning
        for call in calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message

    def completion(self, action: Action) -> Any:
        """The answer, as JSON or as a stream. A stream holds the whole reply, as that is complete by now."""
        message, (read, written) = self.reply(action), action.usage
        reason = "tool_calls" if "tool_calls" in message else "length" if action.stop == "length" else "stop"
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self.model}
        if not self.stream:
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            for delta, finish in ((message, None), ({}, reason))
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        return Content("text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode())

    def added_to(self, earlier: ChatRequest, action: Action) -> list[Message] | None:
        """The messages that this request adds to an earlier one and its reply, or None if the histories diverge."""
        known = len(earlier.messages)
        if (
            len(self.messages) < known + 2
            or self.messages[:known] != earlier.messages
            or self.offered_tools != earlier.offered_tools
            or earlier.messages[-1].role == "assistant"  # The reply went on inside that message.
            or (action.stop == "stop_sequence" and earlier.stops)  # The client never saw how the reply ended.
        ):
            return None
        sent, echoed = _Message.model_validate(earlier.reply(action)), self.messages[known]
        same = echoed.role == "assistant" and sent.content.strip() == echoed.content.strip()
        return self.chat()[known + 1 :] if same and sent.tool_calls == (echoed.tool_calls or None) else None
