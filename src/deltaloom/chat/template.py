"""Renders a model's chat template as transformers does. A template is a stranger's code, so it runs in a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from deltaloom.errors import ModelError, RequestError


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the variables that name special tokens, such as `eos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(tokens, raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source.removeprefix("\ufeff"))  # An editor's BOM.
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except (SyntaxError, RecursionError) as error:  # Jinja leaves these to Python, such as a break with no loop.
            raise ModelError(f"the chat template is not valid Jinja: {error.args[0]}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template can raise anything on values that it did not expect.
            raise RequestError(f"the chat template refused the messages: {error}") from None


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
