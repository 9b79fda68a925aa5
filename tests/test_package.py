"""The package's layers, its public names, and its installation."""

import ast
import graphlib
import importlib.metadata
import itertools
import runpy
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest

import tvmops
from bundle_helpers import smoothing_bundle
from helpers import ROOT, python
from tvmops import ops

#: Each layer imports only from those before it.
LAYERS = (
    "errors version system dtypes nested formats lang runtime arrays tracing ops sharding workers checks torch bench "
    "tuning aot cli"
)
#: The compiler takes seconds to load. It builds on the first layers, and the others import it only inside a function.
COMPILER, UNDER_THE_COMPILER = {"schedules", "compiler"}, {"errors", "system", "dtypes", "formats", "lang", "runtime"}
PACKAGE = ROOT / "tvmops"
MODULES = {
    ".".join(("tvmops", *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__"): path
    for root, folder in ((PACKAGE, PACKAGE), (ROOT, ROOT / "schedules"))
    for path in folder.rglob("*.py")
}


def imported(module, also_in_functions):
    tree = ast.parse(MODULES[module].read_text())
    hints = {node for one in tree.body if isinstance(one, ast.If) for node in ast.walk(one)}
    for node in set(ast.walk(tree) if also_in_functions else tree.body) - hints:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def layer_of(module):
    return (*module.split("."), "")[1]


@pytest.mark.parametrize("layer", [*LAYERS.split(), *sorted(COMPILER)])
def test_imports_point_one_way(layer):
    own = [module for module in MODULES if layer_of(module) == layer]
    at_once, later = ({name for module in own for name in imported(module, deep)} for deep in (False, True))
    ours = {layer_of(name) for name in later if name in MODULES}
    assert own
    if layer in COMPILER:
        assert ours <= UNDER_THE_COMPILER | {"schedules", layer}
        return
    order = LAYERS.split()
    assert ours <= {*order[: order.index(layer) + 1], *COMPILER, *[""] * (layer == "torch")}
    if order.index(layer) < order.index("aot"):
        assert not {name for name in at_once if name.partition(".")[0] == "tvm" or layer_of(name) in COMPILER}


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: {name for name in imported(module, True) if name in MODULES} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 150


def test_the_public_names_are_the_operators():
    for_drop_ins = {"linear", "mmdet_box_loss", "mmdet_dice_loss", "probability_focal_loss", "squared_error"}
    public = [operator for name, operator in ops.catalogue().items() if name not in for_drop_ins]
    functions = {function.__name__ for operator in public for function in operator.functions}
    assert set(tvmops.__all__) == {"Error", "elementwise", "rowwise", "lang", "load_bundle", "tune", *functions}


def test_the_stub_is_current():
    assert (PACKAGE / "__init__.pyi").read_text() == runpy.run_path(str(ROOT / "tools" / "write_stub.py"))["stub"]()


def test_a_program_without_bfloat16_never_imports_ml_dtypes():
    python("import sys, tvmops; assert 'ml_dtypes' not in sys.modules")


def run(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def checkout(folder, has_links=True):
    """A copy of the project. Without links, it has the text files that git makes of them on Windows."""
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "__pycache__"))
    for link in (path for path in (folder / "tvmops").iterdir() if path.is_symlink() and not has_links):
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    return folder


@pytest.mark.parametrize("source", ["wheel", "git without links"])
def test_installed_outside_the_checkout(tmp_path, source):
    project, site = checkout(tmp_path / "project", has_links=source == "wheel"), tmp_path / "site"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", project)
        (requirement,) = project.glob("dist/*.whl")
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert tops == {"tvmops", f"tvmops-{tvmops.__version__}.dist-info"}
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    shutil.rmtree(project)
    program = "import tvmops; assert tvmops.p_norm([3.0, 4.0]) == 5; print(tvmops.schedules.cpu.__file__)"
    done = python(program, PYTHONSAFEPATH=1, PYTHONPATH=site, TVMOPS_CACHE_DIR=tmp_path / "cache")
    assert done.stdout.startswith(str(site))
    assert all((site / "tvmops" / name).exists() for name in ("tuning_logs/README.md", "py.typed", "__init__.pyi"))


def wheel_of(project, folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, project)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.mark.parametrize("has_links", [True, False], ids=["links", "no links"])
def test_the_runtime_s_wheel_has_the_same_files(tmp_path, has_links):
    project = checkout(tmp_path / "project", has_links)
    whole, runtime = (
        sorted(
            (file.filename, file.CRC)
            for file in zipfile.ZipFile(wheel_of(source, tmp_path / f"from {source.name}")).infolist()
            if ".dist-info/" not in file.filename
        )
        for source in (project, project / "runtime-only")
    )
    assert runtime == whole
    assert "tvmops/schedules/cpu/map.py" in dict(runtime)


def test_the_runtime_needs_no_other_versions_than_tvmops():
    whole, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, ROOT / "runtime-only")
    )

    def requirements(project):
        return {*itertools.chain(project["dependencies"], *project["optional-dependencies"].values())}

    assert requirements(runtime) < requirements(whole)
    assert runtime["requires-python"] == whole["requires-python"]


@pytest.mark.slow
def test_the_runtime_passes_pip_s_check_and_runs_a_bundle(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (site,), program = tmp_path.glob("venv/lib/*/site-packages"), tmp_path / "venv/bin/python"
    for package in map(importlib.metadata.distribution, ("numpy", "ml_dtypes", "loky", "cloudpickle")):
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    pip = [sys.executable, "-I", "-m", "pip", "--python", program]
    run(*pip, "install", "--no-index", wheel_of(ROOT / "runtime-only", tmp_path / "dist"))
    run(*pip, "check")
    call = "import numpy, tvmops; print(tvmops.label_smooth_grad(numpy.float32([2]), epsilon=0.5))"
    settings = {"TVMOPS_BUNDLE": str(smoothing_bundle())}
    assert subprocess.check_output([program, "-I", "-c", call], env=settings, text=True) == "[1.]\n"
