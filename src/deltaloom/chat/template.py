"""Renders a model's chat template as transformers does. A template is a stranger's code, so it runs in a sandbox."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from time import thread_time
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from deltaloom.errors import ModelError, RequestError

MOST_SECONDS = 5  # Of the processor, for one rendering.

_DEADLINE = "the deadline"  # No template can spell this variable's name.


class SlowTemplateError(RequestError):
    """A rendering ran out of time."""


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the variables that name special tokens, such as `eos_token`."""
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock])
        environment.filters.update(tojson=_tojson, _timed=_timed)
        environment.globals.update(tokens, raise_exception=_raise_exception, strftime_now=_strftime_now)
        try:
            tree = environment.parse(source.removeprefix("\ufeff"))  # An editor's BOM.
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except (SyntaxError, RecursionError) as error:  # Jinja leaves these to Python, such as a break with no loop.
            raise ModelError(f"the chat template is not valid Jinja: {error.args[0]}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, _DEADLINE: thread_time() + MOST_SECONDS})
        except SlowTemplateError:
            raise
        except Exception as error:  # A template can raise anything on values that it did not expect.
            raise RequestError(f"the chat template refused the messages: {error}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template can repeat itself only by a loop or a call, and each looks at the time."""

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return super().call(context, callee, *args, **kwargs)


@pass_context
def _timed(context: Context, values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        _check_time(context)
        yield value


def _check_time(context: Context) -> None:
    if thread_time() > context[_DEADLINE]:
        raise SlowTemplateError(f"the chat template ran for more than the limit of {MOST_SECONDS} seconds")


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
