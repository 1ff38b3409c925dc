"""The tools of /v1/responses, which the model sees as plain functions, and their calls in each tool's own form."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from deltaloom.chat.calls import ToolCall
from deltaloom.errors import RequestError
from deltaloom.server.dialects.fields import Many, Schema
from deltaloom.server.dialects.tools import arguments_text, function_tool
from deltaloom.server.job import Json

INPUT = "input"  # The one parameter of a custom tool, which takes free text.
_TAKES_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class InputFormat(BaseModel, extra="allow"):
    syntax: str = ""
    definition: str | None = None


class Member(BaseModel, extra="allow"):
    """It keeps the fields that are not read, since a response repeats its tools."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: InputFormat | None = None


class ResponsesTool(Member):
    tools: Many[Member] = []  # A namespace's.


@dataclass(frozen=True)
class _Origin:
    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    """A member of a namespace keeps its own name unless another tool has it too."""

    def __init__(self, tools: Sequence[ResponsesTool]) -> None:
        self.functions: list[Json] = []
        self.skipped: list[str] = []
        self._origins: dict[str, _Origin] = {}
        members = list(_members(tools))
        uses = Counter(member.name for _, member, _ in members)
        for namespace, member, heading in members:
            if member.type not in ("function", "custom"):
                self.skipped.append(member.type)
                continue
            if not member.name:
                raise RequestError(f'a tool of type {member.type} needs a "name"')
            shown = f"{namespace}__{member.name}" if namespace and uses[member.name] > 1 else member.name
            self._origins[shown] = _Origin(member.name, namespace, member.type == "custom")
            self.functions.append(_function(shown, member, heading))
        self._shown = {(origin.namespace, origin.name): shown for shown, origin in self._origins.items()}

    def shown_name(self, name: str, namespace: str | None) -> str:
        """What the model calls a tool."""
        return self._shown.get((namespace or None, name), name)

    def call_item(self, call: ToolCall) -> Json:
        origin = self._origins.get(call.name, _Origin(call.name))
        item = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
        if not origin.custom:
            return {"type": "function_call", **item, "arguments": arguments_text(call)}
        text = call.arguments.get(INPUT, next(iter(call.arguments.values()), ""))  # Models misname the parameter.
        return {"type": "custom_tool_call", **item, "input": text if isinstance(text, str) else arguments_text(call)}


def _members(tools: Sequence[ResponsesTool]) -> Iterator[tuple[str | None, Member, str | None]]:
    """Each tool, with its namespace and what to say of that. Only the first member gets the long description."""
    for tool in tools:
        if tool.type != "namespace":
            yield None, tool, None
        for place, member in enumerate(tool.tools):
            about = f": {tool.description}" if tool.description and not place else ""
            yield tool.name, member, f"Part of {tool.name}{about}"


def _function(name: str, member: Member, heading: str | None) -> Json:
    lines = [heading, member.description]
    if member.format and member.format.definition:
        lines.append(f"The {INPUT} must match this {member.format.syntax} grammar:\n{member.format.definition}")
    parameters = _TAKES_TEXT if member.type == "custom" else member.parameters
    return function_tool(name, "\n".join(filter(None, lines)) or None, parameters, member.strict)
