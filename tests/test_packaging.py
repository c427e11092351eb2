"""What pip installs, and what the registry reads."""

import json
import sys
from pathlib import Path

import pytest
import tomlkit
from support import installing
from support.comfy import PACK
from support.installing import output

import trainer_core

PROJECT = tomlkit.parse((PACK / "pyproject.toml").read_text(encoding="utf-8")).unwrap()


def test_every_package_is_listed():
    """setuptools builds a wheel without a package that is not."""
    folders = {path.parent.relative_to(PACK / "trainer_core") for path in (PACK / "trainer_core").rglob("*.py")}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == {".".join(["flux2_trainer", *f.parts]) for f in folders}


def test_the_registry_finds_its_fields():
    project, comfy = PROJECT["project"], PROJECT["tool"]["comfy"]
    assert project["version"] == trainer_core.__version__
    assert all([project["description"], project["license"], project["urls"]["Repository"]])
    assert all([comfy["PublisherId"], comfy["DisplayName"]])
    assert "web" not in comfy, "beside WEB_DIRECTORY, it would load every script twice"


def test_the_registry_archive_has_the_pack_and_no_development_files():
    ignored_paths = output("git", "ls-files", "--cached", "--ignored", "--exclude-from=.comfyignore", cwd=PACK)
    ignored_roots = {path.split("/")[0] for path in ignored_paths.splitlines()}
    assert ignored_roots == {".ci", "benchmarks", "scripts", "tests", "Makefile"}


def test_safetensors_is_required():
    assert "safetensors" in (PACK / "requirements.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_install_runs_the_demo_outside_the_checkout(tmp_path, route):
    """In an environment that has only what requirements.txt leads to."""
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    programs = tmp_path / "venv" / Path(sys.executable).parent.name
    python, have = programs / Path(sys.executable).name, installing.installed_in(installing.site_of(sys.executable))
    lent = installing.needed_by(installing.requirements_in(PACK / "requirements.txt"), have)
    installing.lend(lent | {"setuptools": have["setuptools"]}, installing.site_of(python), tmp_path / "lent")
    repository = installing.publish(tmp_path)
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        output("git", "clone", repository, tmp_path / "clone")
        output(sys.executable, "-m", "build", "--no-isolation", tmp_path / "clone")  # an sdist, and the wheel from that
        (source,) = (tmp_path / "clone" / "dist").glob("*.whl")
    output(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-build-isolation", source)

    said = output(programs / "flux2-trainer", "demo", "--out", "demo", "--steps", "2", "--json", cwd=tmp_path)
    assert json.loads(said.splitlines()[-1])["step"] == 2
    assert (tmp_path / "demo" / "grid.png").is_file()
    assert str(tmp_path / "venv") in (tmp_path / "demo" / "run.toml").read_text(encoding="utf-8")
