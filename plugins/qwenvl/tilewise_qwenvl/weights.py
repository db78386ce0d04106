"""The weights' names, as Qwen2-VL and Qwen2.5-VL were published and as transformers 5 and Qwen3-VL have them."""

from collections.abc import Collection, Mapping

from torch import Tensor

from tilewise.contract import WeightMap
from tilewise.layers import TIMM_VIT, decoder_renames, prefix_of
from tilewise_qwenvl.config import QwenVLConfig

_TOWER = TIMM_VIT | {
    r"tower\.embeddings\.patch_embedding": "patch_embed.proj",
    r"tower\.embeddings\.position_embedding": "pos_embed",
    r"tower\.layers": "blocks",
}
_BEFORE_3 = {r"merger\.norm": "merger.ln_q", r"merger\.mlp\.fc1": "merger.mlp.0", r"merger\.mlp\.fc2": "merger.mlp.2"}
_FROM_3 = {r"(blocks\.\d+\.mlp)\.fc": r"\1.linear_fc", r"mlp\.fc": "linear_fc", "deepstack": "deepstack_merger_list"}


def weight_map(config: QwenVLConfig, names: Collection[str]) -> WeightMap:
    tower = prefix_of("patch_embed.proj.weight", names, "model.visual.")
    parts = decoder_renames(names, "model.language_model.") | {r"^vision\.": tower}
    return WeightMap(_TOWER | (_FROM_3 if config.generation == 3 else _BEFORE_3) | parts, read=_read)


def _read(weights: Mapping[str, Tensor], name: str) -> Tensor:
    """The patch embedding spans frames. A still image fills them all alike, so their weights add up."""
    return weights[name].float().sum(2) if name.endswith("patch_embed.proj.weight") else weights[name]
