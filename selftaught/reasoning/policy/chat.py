"""Messages as the text that a model's chat template makes of them."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from selftaught.errors import explained


def rendered(tokenizer: Any, messages: Sequence[dict[str, Any]], day: date) -> str:
    """Up to the reply's start, or its end if the assistant's turn is last. The template's clock stands at `day`."""
    from jinja2 import TemplateError

    goes_on = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
    roles = ", ".join(str(each["role"]) for each in messages)
    refusal = f"The model's chat template refuses these messages ({roles})"
    remedy = "Change the messages or the system prompt to suit it, or use another model."
    with explained(refusal, TemplateError, TypeError, ValueError, remedy=remedy):
        return tokenizer.apply_chat_template(list(messages), tokenize=False, strftime_now=day.strftime, **options)


def transcript(messages: Sequence[dict[str, Any]]) -> str:
    """For a model without a template."""
    return "".join(f"{each['role'].capitalize()}: {each['content']}\n\n" for each in messages) + "Assistant:\n"
