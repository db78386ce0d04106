"""A chat template for a checkpoint that has none, or a wrong one."""

import json


def turn_template(
    system: str | None = None,
    *,
    start: str = "<|im_start|>%s\n",
    end: str = "<|im_end|>\n",
    image: str | None = None,
) -> str:
    """Each turn lies between `start`, with %s for its role, and `end`. The defaults are ChatML's.

    `system` opens a chat that has no system turn. `image` is written for each image, with nothing between a message's
    parts. Without it, the core joins the parts by newlines.
    """
    content = "{{ message.content + end }}"
    if image is not None:
        content = (
            "{% for part in message.content %}{{ part.text if part.type == 'text' else image }}{% endfor %}{{ end }}"
        )
    values = ", ".join(json.dumps(text or "", ensure_ascii=False) for text in (start, end, system, image))
    opening = "{% if messages[0].role != 'system' %}{{ start % 'system' + system + end }}{% endif %}"
    return (
        f"{{% set start, end, system, image = {values} %}}{'' if system is None else opening}"
        "{% for message in messages %}{{ start % message.role }}" + content + "{% endfor %}"
        "{% if add_generation_prompt %}{{ start % 'assistant' }}{% endif %}"
    )
