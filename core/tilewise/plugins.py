"""Finding the installed plugins, and the one that claims a checkpoint."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pluggy

from tilewise.contract import hooks
from tilewise.contract.errors import CheckpointError

if TYPE_CHECKING:
    from tilewise.contract import Checkpoint, ModelSpec

logger = logging.getLogger(__name__)

Hooks = Mapping[str, Callable[..., object]]  # by plugin name

_CHOICE = "TILEWISE_PLUGINS"  # a variable, so that ranks and replicas inherit it

# The plugin to install for a model type. The vision tower's type is looked up first, as it is the more telling.
_INSTALL_HINTS = {
    **dict.fromkeys(["llava", "llava_next", "llava_onevision"], "llava"),
    **dict.fromkeys(["internvl", "internvl_chat"], "internvl"),
    **dict.fromkeys(["minicpmv"], "minicpmv"),
    **dict.fromkeys(["pixtral", "mistral3"], "pixtral"),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl"], "qwenvl"),
}


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str  # with its version
    error: str | None  # why it failed to load
    left_out: bool = False

    @property
    def status(self) -> str:
        if self.left_out:
            return f"left out by {_CHOICE}"
        return f"failed: {self.error}" if self.error else "ok"


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager(hooks.PROJECT)
        self.manager.add_hookspecs(hooks)
        self._chosen = os.environ.get(_CHOICE, "").replace(",", " ").split()
        entries = sorted(metadata.entry_points(group=hooks.PROJECT), key=lambda entry: entry.name)
        self.plugins = [self._load(entry) for entry in entries]

    @property
    def in_process(self) -> Hooks:
        """The hooks that no entry point would give another process."""
        installed = {plugin.name for plugin in self.plugins}
        hooks = self.manager.hook.tilewise_model.get_hookimpls()
        return {hook.plugin_name: hook.function for hook in hooks if hook.plugin_name not in installed}

    def adopt(self, functions: Hooks) -> None:
        """Registers hooks from the running program. Each replaces any plugin of its name."""
        for name, function in functions.items():
            self.plugins = [plugin for plugin in self.plugins if plugin.name != name]
            self.manager.unblock(name)
            if self.manager.has_plugin(name):
                self.manager.unregister(name=name)
            self.manager.register(type(name, (), {"tilewise_model": staticmethod(function)}), name)

    def claim(self, checkpoint: Checkpoint) -> ModelSpec:
        """A plugin that raises is passed over if another claims the checkpoint."""
        claims: dict[str, ModelSpec] = {}
        failures: dict[str, Exception] = {}
        for hook in self.manager.hook.tilewise_model.get_hookimpls():
            try:
                if spec := hook.function(checkpoint):
                    claims[hook.plugin_name] = spec  # type: ignore[assignment]
            except Exception as error:
                failures[hook.plugin_name] = error
        if len(claims) > 1:
            raise CheckpointError(
                f"the plugins {' and '.join(claims)} claim {checkpoint.name}; "
                f"uninstall all but one, or set {_CHOICE} to the one to load"
            )
        for name, failure in failures.items():
            if not claims:
                cause = failure if isinstance(failure, CheckpointError) else repr(failure)
                raise CheckpointError(f"the {name} plugin cannot load {checkpoint.name}: {cause}") from failure
            logger.warning("the %s plugin was skipped: %r", name, failure)
        if not claims:
            raise CheckpointError(self._unclaimed(checkpoint))
        return claims.popitem()[1]

    def _load(self, entry: metadata.EntryPoint) -> Plugin:
        distribution = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
        if self._chosen and entry.name not in self._chosen:
            return Plugin(entry.name, distribution, None, left_out=True)
        try:  # pluggy's own loader lets one broken plugin stop the host
            self.manager.register(_compatible(entry.load()), entry.name)
        except Exception as error:
            if not isinstance(error, ValueError) or not self.manager.has_plugin(entry.name):
                self.manager.set_blocked(entry.name)  # pluggy keeps a plugin that failed its validation
            logger.warning("the %s plugin failed to load: %r", entry.name, error)
            return Plugin(entry.name, distribution, f"{type(error).__name__}: {error}")
        return Plugin(entry.name, distribution, None)

    def _unclaimed(self, checkpoint: Checkpoint) -> str:
        config = checkpoint.config
        if "vision_encoder" in checkpoint.json("params.json"):  # Mistral's own layout
            config = {"model_type": "pixtral"}
        if not config:
            return f"{checkpoint.name} has no config.json, and no plugin knows its layout"
        kinds = [(config.get("vision_config") or {}).get("model_type"), config.get("model_type")]
        wanted = next((_INSTALL_HINTS[kind] for kind in kinds if kind in _INSTALL_HINTS), None)
        architecture = ", ".join(config.get("architectures") or []) or config.get("model_type")
        message = f"no plugin claims {checkpoint.name} ({architecture})"
        for plugin in self.plugins:
            if plugin.error:
                message += f"; the {plugin.name} plugin failed to load ({plugin.error})"
        if self._chosen:
            message += f"; {_CHOICE} loads only {', '.join(self._chosen)}"
        if wanted and all(plugin.name != wanted for plugin in self.plugins):
            return f"{message}; install tilewise-{wanted}: {_install_command(wanted)}"
        return f"{message}; `tilewise plugins` lists the installed ones"


@cache
def registry() -> Registry:
    return Registry()


def register_plugin(hook: Callable[[Checkpoint], ModelSpec | None], name: str = "in-process") -> None:
    """Adds a plugin without installing it. It replaces one of the same name, so a notebook's cell can run again."""
    registry().adopt({name: hook if hasattr(hook, f"{hooks.PROJECT}_impl") else hooks.hookimpl(hook)})


def _compatible(module: object) -> object:
    written_for, own = getattr(module, "TILEWISE_CONTRACT", 1), hooks.CONTRACT_VERSION  # silence means the first
    if written_for != own:
        older = "Tilewise" if isinstance(written_for, int) and written_for > own else "the plugin"
        raise ImportError(
            f"it is written for version {written_for!r} of the contract, but this Tilewise has version {own}; "
            f"upgrade {older}"
        )
    return module


def _install_command(plugin: str) -> str:
    """Plugins are in the repository that the core was installed from, which pip records (PEP 610)."""
    origin = json.loads(metadata.distribution("tilewise").read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return f"pip install 'git+{origin['url']}@{origin['vcs_info']['commit_id']}#subdirectory=plugins/{plugin}'"
    if "dir_info" in origin:
        return f"pip install '{url2pathname(urlsplit(origin['url']).path)}/plugins/{plugin}'"
    return f"pip install ./plugins/{plugin} in a clone of Tilewise"
