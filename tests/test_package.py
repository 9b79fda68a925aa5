"""The package's layers, its public names, and its installation."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

import tvmops
from helpers import ROOT, python
from tvmops import ops

# What each layer may import when it is itself imported. The runtime reaches the compiler inside a function.
LAYERS = {
    "runtime": {"runtime"},
    "frameworks": {"frameworks", "runtime", "torch", "pyopencl", "jax", "tvmops"},
    "torch": {"torch", "tvmops", "ops", "frameworks"},
    "ops": {"ops", "frameworks", "runtime"},
    "computes": {"computes", "runtime", "tvm"},
    "schedules": {"schedules", "computes", "runtime", "tvm"},
    "compiler": {"compiler", "schedules", "computes", "runtime", "tvm"},
}


def imported(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).removeprefix("tvmops.").partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_import_directions(layer):
    names = {name for path in (ROOT / "tvmops" / layer).rglob("*.py") for name in imported(path)}
    assert layer in names
    assert names - sys.stdlib_module_names - {"numpy", "dtypes", "errors"} <= LAYERS[layer]


def test_the_public_names_are_the_operators():
    functions = {function.__name__ for operator in ops.catalogue().values() for function in operator.functions}
    assert set(tvmops.__all__) == {"Error", "load_bundle", "tune", *functions}


def test_a_program_without_bfloat16_never_imports_ml_dtypes():
    python("import sys, tvmops; assert 'ml_dtypes' not in sys.modules")


def run(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "__pycache__"))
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
    assert (site / "tvmops" / "tuning_logs").is_dir()
