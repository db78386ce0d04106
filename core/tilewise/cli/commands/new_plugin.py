"""Write a model plugin that installs and passes the laws as it is."""

import argparse
import re
import shlex
from importlib import metadata
from pathlib import Path
from string import Template

from tilewise.contract.hooks import CONTRACT_VERSION
from tilewise.plugins import registry

_SCAFFOLD = Path(__file__).parents[1] / "scaffold"  # its files end in .in, so that no tool takes them for code


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the model family, such as deepseek-vl")
    parser.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="A new folder. Default: tilewise-NAME.")


def run(arguments: argparse.Namespace) -> int:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_.][A-Za-z0-9]+)*", arguments.name):
        raise ValueError(f"the name {arguments.name!r} must be letters and digits joined by hyphens, a letter first")
    name = re.sub(r"[_.]", "-", arguments.name.lower()).removeprefix("tilewise-")
    package = f"tilewise_{name.replace('-', '_')}"
    if name == "kernels" or any(plugin.name == name for plugin in registry().plugins):
        raise ValueError(f"{package} is installed already; choose another name")
    folder: Path = arguments.output or Path(f"tilewise-{name}")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty; remove it, or give another folder with -o")

    fields = {"name": name, "package": package, "contract": CONTRACT_VERSION, "version": metadata.version("tilewise")}
    for template in _SCAFFOLD.rglob("*.in"):
        target = folder / template.relative_to(_SCAFFOLD).with_suffix("").as_posix().replace("package", package)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(template.read_text()).substitute(fields))
    print(f"Wrote {folder}. Next:\n  cd {shlex.quote(str(folder))}\n  pip install -e '.[test]'\n  pytest")
    return 0
