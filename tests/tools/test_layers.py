"""Imports point one way: between the parts of every folder of the library, and between the shim's files."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

from pytest import mark

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src"
FOLDERS = [SOURCE, *(it.parent for it in SOURCE.rglob("mod.rs"))]


def imports(file):
    """The paths, from the crate's root, that a file names."""
    module = file.relative_to(SOURCE).with_suffix("").parts
    module = module[:-1] if module[-1] == "mod" else module
    code = re.sub(r"//.*", "", file.read_text())
    for start, rest, group in re.findall(r"\b(crate::|(?:super::)+)([\w:]*)(?:\{([^;]*)\};)?", code):
        base = () if start == "crate::" else module[: -start.count("super")]
        for name in re.findall(r"[\w:]+", group) or [""]:
            yield (*base, *(rest + name).split("::"))


@mark.parametrize("folder", FOLDERS, ids=lambda it: str(it.relative_to(ROOT)))
def test_modules_form_no_circle(folder):
    here = folder.relative_to(SOURCE).parts
    parts = {it.stem: it for it in folder.iterdir() if it.stem not in ("mod", "lib", "bin")}
    needs = {}
    for name, part in parts.items():
        files = [part] if part.is_file() else part.rglob("*.rs")
        paths = [path for file in files for path in imports(file)]
        inside = {path[len(here)] for path in paths if path[: len(here)] == here and len(path) > len(here)}
        needs[name] = inside & parts.keys() - {name}
    assert set(TopologicalSorter(needs).static_order()) == parts.keys()


def test_the_shim_forms_no_circle():
    files = (ROOT / "c_shim").glob("*.[ch]")
    needs = {it.name: re.findall(r'#include "(ferry_.*)"', it.read_text()) for it in files}
    assert list(TopologicalSorter(needs).static_order())[-1] == "ferry_netmod.c"
