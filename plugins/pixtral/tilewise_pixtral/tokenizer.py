"""The tokenizer, with the `tokenizers` back end whether or not mistral-common is installed, and its chat template."""

import json
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from tilewise.contract import Checkpoint, CheckpointError, require

_UNLISTED_CONTROLS = (  # in order of id, for a tekken.json that is too old to list its own
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_SYSTEM_TURNS = {"v3": False, "v7": True, "v11": True, "v13": True}  # by the version of tekken.json


def mistral_template(*, system_turns: bool) -> str:
    """Without turns of their own, system prompts open the last turn of the user."""
    template = resources.files(__package__).joinpath("chat.jinja").read_text(encoding="utf-8")
    return f"{{%- set system_turns = {system_turns} %}}\n{template}"


def load_tokenizer(checkpoint: Checkpoint, tekken: dict[str, Any]) -> Any:
    """From tokenizer.json if `tekken` is empty."""
    if tekken:
        return from_tekken(tekken)
    if not ((folder := checkpoint.tokenizer_folder) / "tokenizer.json").is_file():
        raise CheckpointError(f"{folder} has neither tokenizer.json nor tekken.json; pass one's folder as `tokenizer`")
    # Mistral Small 3.1's tokenizer.json splits words by another pattern than the model was trained with.
    return checkpoint.load_tokenizer(mistral_format=False, fix_mistral_regex=True)


def from_tekken(tekken: dict[str, Any]) -> Any:
    version = tekken.get("config", {}).get("version")
    require("the version of tekken.json", version, *_SYSTEM_TURNS)
    # transformers' converter takes a file, and asks mistral-common for the control tokens if that has none.
    unlisted = [{"rank": rank, "token_str": token} for rank, token in enumerate(_UNLISTED_CONTROLS.split())]
    with TemporaryDirectory() as folder:
        complete = Path(folder, "tekken.json")
        complete.write_text(json.dumps({**tekken, "special_tokens": tekken.get("special_tokens") or unlisted}))
        tokenizer: Any = convert_tekken_tokenizer(str(complete), mistral_template(system_turns=_SYSTEM_TURNS[version]))
    tokenizer.add_bos_token = True
    return tokenizer
