"""The modules of each crate import each other without cycles."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = [ROOT / "kernels/src", *sorted(ROOT.glob("crates/*/src"))]
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)


def expand_use_tree(tree):
    """The paths of `a::{b, c::{d, e}}`, as tuples."""
    prefixes, paths, path = [()], [], ()
    for token in re.findall(r"\bas \w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            paths += [prefixes[-1] + path] if path else []
            path = ()
            if token == "}":
                prefixes.pop()
        elif not token.startswith("as "):
            path += (token,)
    return paths


def read_modules(directory):
    modules = {}
    for file in directory.rglob("*.rs"):
        parts = file.relative_to(directory).with_suffix("").parts
        if parts[0] not in ("bin", "main") or not (directory / "lib.rs").exists():
            code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]")[0])
            modules[parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts] = code
    return modules


def resolve_path(modules, module, path):
    """The module that defines `path`, following re-exports."""
    for index, name in enumerate(path):
        if name in ("crate", "super", "self"):
            module = {"crate": (), "super": module[:-1], "self": module}[name]
        elif (*module, name) in modules:
            module = (*module, name)
        elif index == 0:
            return None
        else:
            imports = [imported for _, tree in USE.findall(modules[module]) for imported in expand_use_tree(tree)]
            origins = [imported for imported in imports if imported[-1] == name and imported != path]
            return resolve_path(modules, module, origins[0]) if origins else module
    return module


def build_import_graph(directory):
    modules, graph = read_modules(directory), {}
    for module, code in modules.items():
        paths = [path for is_export, tree in USE.findall(code) if not is_export for path in expand_use_tree(tree)]
        paths += [tuple(path.split("::")) for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code))]
        graph[module] = {resolve_path(modules, module, path) for path in paths} - {None, module}
    return graph


@pytest.mark.parametrize("depth", [1, None], ids=["directories", "files"])
@pytest.mark.parametrize("directory", SOURCE_DIRECTORIES, ids=lambda directory: directory.parent.name)
def test_imports_have_no_cycles(directory, depth):
    graph = {}
    for module, targets in build_import_graph(directory).items():
        graph.setdefault(module[:depth], set()).update({target[:depth] for target in targets} - {module[:depth]})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 1
