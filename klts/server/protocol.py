"""Validates a request of OpenAI's chat completions, and turns it into the engine's sequences."""

import dataclasses
from typing import Annotated, Any

import pydantic
from pydantic import Field

from klts.config import SETTING_NAMES, Options, Setting, split_keywords
from klts.engine.sequence import Sequence
from klts.errors import KltsError
from klts.request_builder import RequestBuilder
from klts.text.examples import Example

MAX_CHOICES, MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 16, 16, 256
# OpenAI's parameters that klts cannot honour, and the values at which they ask for nothing.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
    **{name: [[], {}] for name in ("logit_bias", "tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "service_tier": ["auto", "default"],
    "store": [False],
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # they change no response of OpenAI's either

StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def build_body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "server_error" if self.status >= 500 else None
        fields = {"message": str(self), "type": kind or "invalid_request_error"}
        return {"error": fields | {"param": self._param, "code": self._code}}


class StreamOptions(pydantic.BaseModel, extra="forbid", strict=True):
    include_usage: bool | None = None


class ChatRequest(pydantic.BaseModel, extra="allow", strict=True):
    """`klts.Setting` and `klts.Options` check the ranges. No field can name a file, a template or a function."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | None = None
    # klts's own fields.
    source: Any = None
    guide: str | None = None
    sigma: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    alpha: float | None = None
    alpha_floor: float | None = None
    theta: float | None = None
    select: bool | None = None
    cite: bool | None = None


def parse_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except pydantic.ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = next(map(str, problem["loc"]), None)
        raise ApiError(400, f"{name or 'the body'}: {problem['msg']}", name) from error
    for name, value in (request.model_extra or {}).items():
        if value is not None and name not in _LABELS and value not in _NEUTRAL_VALUES.get(name, []):
            raise ApiError(
                400, f"klts does not support the parameter {name[:80]!r}", name[:80], "unsupported_parameter"
            )
    for number, message in enumerate(request.messages, 1):
        for name in (name for name, value in message.items() if value and name not in ("role", "content")):
            problem_text = f"klts does not support the field {name[:80]!r} of message {number}"
            raise ApiError(400, problem_text, "messages", "unsupported_parameter")
    if request.messages[-1].get("role") != "user":
        raise ApiError(400, "the last message must have the role user", "messages")
    return request


@dataclasses.dataclass(frozen=True)
class SequenceBuilder:
    """Applies the server's options to requests. Its `max_new_tokens` and `max_input_tokens` are limits."""

    requests: RequestBuilder
    options: Options
    judge: Any  # None refuses `select` and `cite`

    def build(self, request: ChatRequest) -> list[Sequence]:
        if request.model not in (None, name := self.requests.provenance["model"]):
            raise ApiError(404, f"this server has only the model {name!r}", "model", "model_not_found")
        try:
            source = "" if request.source is None else request.source
            example = Example(source=source, messages=request.messages, origin="the request")
            values, options = split_keywords(self._build_keywords(request, bool(example.source_text.strip())))
            specs = [(Setting(**values), index) for index in range(options.num_samples)]
            [sequences] = self.requests.build_requests([(0, example)], lambda _: specs, options)
        except KltsError as error:
            is_too_long = "--max-input-tokens" in str(error)
            raise self._make_length_error() if is_too_long else ApiError(400, str(error)) from error
        if sequences[0].prompt.source_tokens_dropped or sequences[0].prompt.history_turns_dropped:
            raise self._make_length_error()
        return sequences

    def _build_keywords(self, request: ChatRequest, has_source: bool) -> dict[str, Any]:
        limit, lengths = self.options.max_new_tokens or 0, {request.max_tokens, request.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        default = self.requests.resolve_options(Options(chat=self.options.chat)).max_new_tokens or 0
        if (length := next(iter(lengths), None) or min(default, limit)) > limit:
            raise ApiError(400, f"max_tokens may be at most {limit:,} on this server", "max_tokens")
        keywords = request.model_dump(include={*SETTING_NAMES, "stop", "select", "cite"}, exclude_none=True)
        for name in filter(keywords.get, ("select", "cite")):
            if not has_source or self.judge is None:
                raise ApiError(400, f"{name} needs a source, and a server that was started with a judge", name)
            keywords["judge"] = self.judge
        keywords |= {name: getattr(self.options, name) for name in ("template", "chat", "max_input_tokens")}
        seed = None if request.seed is None else request.seed % 2**64
        return keywords | {"num_samples": request.n or 1, "max_new_tokens": length, "seed": seed}

    def _make_length_error(self) -> ApiError:
        limit = f"this server's maximum context length of {self.options.max_input_tokens:,} tokens"
        return ApiError(400, f"the source and the messages exceed {limit}", "messages", "context_length_exceeded")
