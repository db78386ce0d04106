"""The authors' conversation formats. The template in their tokenizer is the bare language model's."""

import json
from dataclasses import dataclass

from tilewise.layers import turn_template

_V2 = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
_V2_5 = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001


@dataclass(frozen=True)
class _Format:
    start: str  # of a turn, with %s for its role
    end: str
    system: str
    lead: str = ""  # in Jinja, which would strip a bare space


_FORMATS = {
    "Hermes-2": _Format("<|im_start|>%s\n", "<|im_end|>", _V2),
    "internlm2-chat": _Format("<|im_start|>%s\n", "<|im_end|>", _V2),
    # Phi-3's SentencePiece class, which the model was trained with, puts a space before the first marker.
    "phi3-chat": _Format("<|%s|>\n", "<|end|>", _V2, lead="{{ ' ' }}"),
    "internvl2_5": _Format("<|im_start|>%s\n", "<|im_end|>\n", _V2_5),
}


def chat_template(name: str | None, system: str | None) -> str:
    """An unknown format is refused only in chat, so that raw prompts and the user's own template still work."""
    if name not in _FORMATS:
        refusal = f"the config's template is {name!r}, not one of {', '.join(_FORMATS)}; give one as chat_template"
        return "{{ raise_exception(" + json.dumps(refusal, ensure_ascii=False) + ") }}"
    known = _FORMATS[name]
    return known.lead + turn_template(known.system if system is None else system, start=known.start, end=known.end)


def stop_tokens(name: str | None) -> list[str]:
    return [_FORMATS[name].end.strip()] if name in _FORMATS else []
