"""Chat templates for checkpoints from before processors had one. They write the prompts that the later ones do."""

from typing import Any

_PARTS = """
{%- macro images(message, after) -%}
    {{ (PLACEHOLDER + after) * (message.content | selectattr("type", "eq", "image") | list | length) }}
{%- endmacro -%}
{%- macro texts(message, before="", after="") -%}
    {% for part in message.content if part.type == "text" %}{{ before + part.text + after }}{% endfor %}
{%- endmacro -%}
"""

_VICUNA = r"""
{%- for message in messages -%}
    {{ "" if message.role == "system" else message.role | upper + ": " }}
    {{- images(message, "\n") + texts(message, after=" ") }}
{%- endfor -%}
{{ "ASSISTANT:" if add_generation_prompt }}"""

_MISTRAL = r"""
{%- set around = {"system": ("<<SYS>>\n", "\n<</SYS>>\n\n"), "user": ("[INST] ", " [/INST]")} -%}
{%- for message in messages -%}
    {{ (images(message, "\n") + texts(message)).join(around.get(message.role, (" ", "</s> "))) }}
{%- endfor -%}"""

_ONEVISION = r"""
{%- for message in messages -%}
    <|im_start|>{{ message.role }} {{ images(message, "") + texts(message, before="\n") }}<|im_end|>
{%- endfor -%}
{{ "<|im_start|>assistant\n" if add_generation_prompt }}"""


def missing_template(config: Any, tokenizer: Any, placeholder: str) -> str | None:
    """None leaves chat to the tokenizer's template, with images written into the text."""
    own, decoder = str(tokenizer.chat_template or ""), config.text_config.model_type
    if placeholder in own:
        return None
    if config.model_type == "llava_onevision":
        turns = _ONEVISION
    elif config.model_type == "llava_next" and decoder == "mistral":
        turns = _MISTRAL
    elif not own and decoder in ("llama", "mistral"):
        turns = _VICUNA
    else:
        return None
    return _PARTS.replace("PLACEHOLDER", repr(placeholder)) + turns
