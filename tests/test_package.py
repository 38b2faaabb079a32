"""Installation, imports and source conventions of the package."""

import ast
import graphlib
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import zipfile

import pytest
import torch

import uda_regularizers as udar
from tests.cli.inputs import write_fit_inputs
from tests.helpers import ROOT

PUBLIC_CALLABLES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (udar, udar.functional)
    for name in module.__all__
    if callable(getattr(module, name))
}


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_import_loads_no_optional_dependency():
    code = "import sys, uda_regularizers; print(*sys.modules)"
    imported_packages = {
        name.partition(".")[0] for name in run_python("-c", code, check=True).stdout.split()
    }
    assert "uda_regularizers" in imported_packages
    assert not imported_packages & {"timm", "torchvision", "matplotlib", "sklearn", "lightning"}


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_package_runs_outside_the_checkout(tmp_path, origin):
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT, check=True)
        (requirement,) = tmp_path.glob("*.whl")
        top_level_names = {
            name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()
        }
        assert {name for name in top_level_names if "dist-info" not in name} == {
            "uda_regularizers",
            "uda_integrations",
        }
    site_directory = tmp_path / "site"
    run_python(
        "-m", "pip", "install", "--no-deps", "--target", site_directory, requirement, check=True
    )
    code = (
        "import doctest, uda_regularizers as udar, uda_integrations.domainbed; "
        "doctest.run_docstring_examples(udar.attach, udar.attach.__globals__); print(udar.__file__)"
    )
    result = run_python(
        "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site_directory)}, check=True
    )
    assert result.stdout.strip() == str(site_directory / "uda_regularizers" / "__init__.py")
    assert (site_directory / "uda_regularizers" / "py.typed").exists()
    assert (site_directory / "bin" / "uda-domainbed").exists()
    arguments = write_fit_inputs(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    run_python(
        site_directory / "bin" / "uda", *arguments, cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "output" / "report.html").exists()


@pytest.mark.skipif(bool(importlib.util.find_spec("domainbed")), reason="DomainBed is importable")
def test_missing_domainbed_error_mentions_pythonpath():
    from uda_integrations.domainbed.cli import main

    with pytest.raises(SystemExit, match="PYTHONPATH"):
        main(["train"])


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_public_docstring_documents_arguments_and_return_value(name):
    value = PUBLIC_CALLABLES[name]
    docstring = inspect.cleandoc(value.__doc__ or "")
    sections = dict(re.findall(r"^(\w+):\n((?: +.*\n?)+)", docstring, re.MULTILINE))
    documented_names = re.findall(r"^ {4}\**(\w+):", sections.get("Args", ""), re.MULTILINE)
    try:
        parameter_names = inspect.signature(value).parameters
    except ValueError:  # An exception class with the built-in constructor has no signature.
        parameter_names = ()
    assert set(parameter_names) - set(documented_names) == set()
    assert inspect.isclass(value) or "Returns" in sections


def parse_modules(*package_directories):
    """Return each module's syntax tree by dotted name. A package's name ends in `.__init__`."""
    return {
        ".".join(path.relative_to(directory.parent).with_suffix("").parts): ast.parse(
            path.read_bytes()
        )
        for directory in package_directories
        for path in directory.rglob("*.py")
    }


def iterate_runtime_imports(node, module_name):
    """Yield the absolute name of each import under `node`, except under `if TYPE_CHECKING`."""
    children = ast.iter_child_nodes(node)
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            relative_name = "." * node.level + (node.module or "")
            parent = importlib.util.resolve_name(relative_name, module_name.rpartition(".")[0])
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        case ast.If(test=ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = node.orelse
    for child in children:
        yield from iterate_runtime_imports(child, module_name)


def iterate_attribute_accesses(tree):
    """Yield the owner's source text and the name of each `owner.name` and `getattr` call."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                yield ast.unparse(owner), name


def test_private_torch_names_are_used_only_in_torch_compat():
    modules = parse_modules(ROOT / "uda_regularizers")
    del modules["uda_regularizers._torch_compat"]
    torch_attributes = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module())}
    violations = []
    for module_name, tree in modules.items():
        violations += [
            (module_name, name)
            for name in iterate_runtime_imports(tree, module_name)
            if re.match(r"torch(\.\w+)*\._(?!_)", name)
        ]
        accesses = list(iterate_attribute_accesses(tree))
        # A name that this module also accesses on `self` belongs to one of its classes.
        project_attributes = {name for owner, name in accesses if owner == "self"}
        allowed_names = (project_attributes - torch_attributes) | {"_replace", "_make", "_asdict"}
        violations += [
            (module_name, f"{owner}.{name}")
            for owner, name in accesses
            if re.match(r"_(?!_)", name)
            and owner not in ("self", "super()")
            and name not in allowed_names
        ]
    assert violations == []


def test_runtime_imports_have_no_cycle():
    modules = parse_modules(
        ROOT / "uda_regularizers", ROOT / "integrations" / "uda_integrations", ROOT / "examples"
    )
    sorter = graphlib.TopologicalSorter()
    for module_name, tree in modules.items():
        for name in iterate_runtime_imports(tree, module_name):
            # `from package import submodule` depends on the submodule, not on `__init__`.
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            if dependency := next(filter(modules.__contains__, candidates), None):
                sorter.add(module_name, dependency)
    sorter.prepare()  # Raises a `CycleError` that lists the modules.
