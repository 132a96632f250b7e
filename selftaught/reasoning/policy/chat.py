"""Messages as the text that a model's chat template makes of them."""

import functools
import string
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from selftaught.errors import explained

# transformers hands a template plain data only, so its function is shadowed by one in the template's own language.
_STOPPED_CLOCK = """
{%- macro strftime_now(format) -%}
  {%- for part in format.split("%%") -%}
    {%- set filled = namespace(text=part) -%}
    {%- for directive, value in date_fields %}{% set filled.text = filled.text.replace(directive, value) %}{% endfor -%}
    {{- filled.text ~ ("" if loop.last else "%") -}}
  {%- endfor -%}
{%- endmacro %}
"""


def rendered(
    tokenizer: Any, messages: Sequence[dict[str, Any]], day: date, variables: Mapping[str, Any] | None = None
) -> str:
    """Up to the reply's start, or its end if the assistant's turn is last. The template's clock stands at `day`."""
    from jinja2 import TemplateError

    goes_on = messages[-1]["role"] == "assistant"
    options: dict[str, Any] = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
    roles = ", ".join(str(each["role"]) for each in messages)
    refusal = f"The model's chat template refuses these messages ({roles})"
    remedy = "Change the messages or the system prompt to suit it, or use another model."
    with explained(refusal, TemplateError, TypeError, ValueError, remedy=remedy):
        if "strftime_now" in (template := tokenizer.get_chat_template()):
            options |= {"chat_template": _STOPPED_CLOCK + template, "date_fields": _fields(day)}
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options, **variables or {})


@functools.cache
def _fields(day: date) -> list[tuple[str, str]]:
    """What each of `strftime`'s directives gives at the start of that day."""
    directives = (f"%{flag}{letter}" for flag in ("", *"-_^0") for letter in string.ascii_letters)
    return [(each, day.strftime(each)) for each in directives]


def transcript(messages: Sequence[dict[str, Any]]) -> str:
    """For a model without a template."""
    return "".join(f"{each['role'].capitalize()}: {each['content']}\n\n" for each in messages) + "Assistant:\n"
