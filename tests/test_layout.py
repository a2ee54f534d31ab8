"""Which folder may import which, and what a wheel holds."""

import ast
import graphlib
import importlib.util
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("kernels", "silvergrace", "publish", "serving")
# From the bottom up. A module imports only from its own entry and from earlier ones, and belongs to the longest entry
# that its name starts with. "" is silvergrace/__init__.py.
ORDER = [
    *("kernels.runtime", "kernels.select", "kernels.quant", "kernels.eligibility", "kernels.ann", "kernels.decode"),
    "kernels.transformer",
    *("errors", "limits", "version", "text", "machine", "rules", "request", "catalog", "catalog.reader"),
    "layers.dataclass_layer",
    *("layers.eligibility", "layers.codec", "layers.items", "layers.towers", "layers.ann", "layers.generative"),
    "layers.pretrained",
    *("layers.ranking", "layers", "config", "indexing", "artifact", "runtime", "live", "explain", "sharding"),
    *("export", "model", "torchrec", ""),
    *("publish.tables", "publish.clustering", "publish.training", "publish.compression", "publish.config_file"),
    "publish.pretrained",
    *("publish.custom", "publish.index", "publish.reindex", "publish.output", "publish", "publish.compare"),
    "testing",
    *("serving.limits", "serving.monitoring", "serving.rpc", "serving.storage", "serving.http", "serving.experiments"),
    *("serving.worker", "serving.frontend", "serving.distributed", "serving.console", "serving.supervisor", "serving"),
    *("serving.following", "serving.handlers", "cli", "__main__"),
]


def sources() -> dict[Path, Path]:
    """Each source file, by its path once installed."""
    return {
        file.relative_to(ROOT) if folder == "silvergrace" else "silvergrace" / file.relative_to(ROOT): file
        for folder in FOLDERS
        for file in (ROOT / folder).rglob("*.py")
        if file == file.resolve()
    }


def module_of(installed: Path) -> str:
    return ".".join(installed.with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(installed): installed for installed in sources()}


def entry_of(module: str) -> str:
    name = module.partition(".")[2]
    return max((entry for entry in ORDER if f"{name}.".startswith(f"{entry}.")), key=len, default="")


def imports(installed: Path, code: str) -> set[str]:
    """The modules of ours that the code imports, inside functions and for type checking too."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), ".".join(installed.parent.parts))
            names |= {name if (name := f"{base}.{alias.name}") in MODULES else base for alias in node.names}
    return names & MODULES.keys()


def forbidden_imports(installed: Path, code: str) -> list[str]:
    own = entry_of(module_of(installed))
    allowed = ORDER[: ORDER.index(own) + 1]
    if own.startswith("serving"):  # a host needs none of publishing's dependencies
        allowed = [entry for entry in allowed if not entry.startswith("publish")]
    if own == "model":  # `load(state=)`, the one import that points up
        allowed = [*allowed, "serving.following"]
    return sorted(name for name in imports(installed, code) if entry_of(name) not in allowed)


def test_every_folder_has_its_place_in_the_order():
    folders = {module_of(installed) for installed in sources() if installed.name == "__init__.py"}
    assert [module for module in MODULES if not entry_of(module)] == ["silvergrace"]
    assert {entry_of(module) for module in MODULES} == set(ORDER)
    assert {folder for folder in folders if entry_of(folder) in ("publish", "serving", "layers")} == {
        f"silvergrace.{name}" for name in ("publish", "serving", "layers")
    }


def test_imports_point_down():
    found = {str(file): forbidden_imports(installed, file.read_text()) for installed, file in sources().items()}
    assert {file: names for file, names in found.items() if names} == {}


def test_no_import_cycle():
    graph = {module_of(installed): imports(installed, file.read_text()) for installed, file in sources().items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)  # a cycle raises, and is named


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("silvergrace/kernels/ann/scan.py", "from silvergrace import InputError"),
        ("silvergrace/kernels/select/top_k.py", "from silvergrace.kernels.quant import int8"),
        ("silvergrace/runtime/engine.py", "def f():\n    from silvergrace.live.catalog import LiveCatalog"),
        ("silvergrace/layers/ann/ivf.py", "from ..pipeline import Pipeline"),
        ("silvergrace/serving/supervisor/routes.py", "import silvergrace.publish.tables"),
        ("silvergrace/publish/__init__.py", "from silvergrace.cli import main"),
    ],
)
def test_an_upward_import_would_be_seen(file, code):
    assert forbidden_imports(Path(file), code)


def test_kernels_is_not_a_package_at_the_root():
    """With an __init__.py, `transformers` takes it for Hugging Face's `kernels` and fails to import."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_holds_the_source_and_nothing_else(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    result = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    static = {f"silvergrace/{file.relative_to(ROOT)}" for file in (ROOT / "serving/console/static").iterdir()}
    data = {"silvergrace/py.typed", "silvergrace/publish/compare/page.html.jinja"}
    assert names == {installed.as_posix() for installed in sources()} | static | data
