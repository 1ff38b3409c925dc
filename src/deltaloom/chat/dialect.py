"""What a chat template takes, found by trying it. No template says so, and their names tell nothing."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, get_args

from deltaloom.chat.parser import FUNCTION
from deltaloom.chat.template import ChatTemplate, SlowTemplateError
from deltaloom.errors import ModelError, RequestError
from deltaloom.options import Effort

_EFFORTS: tuple[Effort, ...] = get_args(Effort)[1:]  # "none" is no level: it turns thinking off.


@dataclass(frozen=True)
class Dialect:
    """`late_roles` are those of system and developer that it shows in the middle of a conversation. `efforts` are the
    values of `reasoning_effort` that it does not refuse. It writes calls as XML if `xml_calls`, and else as JSON.
    It `reasons` if it shows the reasoning of a last answer."""

    late_roles: Collection[str]
    efforts: Collection[Effort]
    xml_calls: bool
    reasons: bool

    def nearest_effort(self, effort: Effort) -> Effort:
        """Of two that are as near, the higher."""
        wanted = _EFFORTS.index(effort)
        return min(self.efforts or [effort], key=lambda other: abs(_EFFORTS.index(other) - wanted - 0.1))


def probe(template: ChatTemplate) -> Dialect:
    def render(*more: dict[str, Any], **variables: Any) -> str:
        messages = [{"role": "user", "content": "Hello"}, *more]
        try:
            return template.render({"messages": messages, "tools": None, "add_generation_prompt": True, **variables})
        except SlowTemplateError as error:
            raise ModelError(f"{error}, on a short conversation; use another template") from None
        except RequestError:
            return ""

    def shows_late(role: str) -> bool:
        text = render({"role": "assistant", "content": "Earlier."}, {"role": role, "content": "Later."})
        return "Later." in text.partition("Earlier.")[2]

    call = {"type": "function", "function": {"name": "probe", "arguments": {}}}
    return Dialect(
        [role for role in ("system", "developer") if shows_late(role)],
        [effort for effort in _EFFORTS if render(enable_thinking=True, reasoning_effort=effort)],
        f"{FUNCTION}probe>" in render({"role": "assistant", "content": "", "tool_calls": [call]}),
        "Because." in render({"role": "assistant", "content": "So.", "reasoning_content": "Because."}),
    )
