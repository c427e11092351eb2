"""The real ComfyUI-Manager installs the pack into a copy of ComfyUI that has only its own requirements."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import installing
from support.browser import CHROMIUM, RUN, SET_WIDGETS, frontend, open_template, status
from support.comfy import PACK, PACK_NAME, host_python, launch, skip_loudly
from support.installing import output, requirements_in, site_of, versions_in

ISOLATED = ("unshare", "--map-root-user", "--net")
NOT_SOURCE = {".git", ".venv", "venv", "custom_nodes", "input", "models", "output", "temp", "user", "tests"}
# The oldest torch and numpy that ComfyUI supports, and a Pillow of their day.
OLD_ROCM = {"torch": "2.7.0+rocm6.3", "torchvision": "0.22.0+rocm6.3", "torchaudio": "2.7.0+rocm6.3"}
OLD_ROCM |= {"numpy": "1.25.0", "pillow": "10.0.0"}


@pytest.fixture(scope="module")
def shop(comfyui, tmp_path_factory):
    """ComfyUI's packages and the Manager in `venv`, the pack in `git`, and what may be installed in `wheels`."""
    if not shutil.which("unshare") or subprocess.call([*ISOLATED, "true"]):
        skip_loudly("MANAGER TESTS SKIPPED: cm-cli calls the registry, and no network namespace can keep it from that")
    folder, host = tmp_path_factory.mktemp("manager"), host_python(comfyui)
    output(host, "-m", "venv", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    site, pip = site_of(python), [python, "-m", "pip", "--quiet"]
    own = installing.needed_by(requirements_in(comfyui / "requirements.txt"), installing.installed_in(site_of(host)))
    output(*pip, "uninstall", "--yes", "setuptools")  # a new environment's is older than torch asks for
    installing.lend(own, site, folder / "lent")
    # GitPython 3.3 runs `git config list`, which needs a newer git than Debian 12 has.
    manager_requirements = ["-r", comfyui / "manager_requirements.txt", "gitpython<3.3"]
    if subprocess.call([*pip, "install", "--no-compile", "--retries", "1", *manager_requirements]):
        skip_loudly("MANAGER TESTS SKIPPED: pip could not fetch ComfyUI-Manager")

    plan = folder / "plan.json"
    output(*pip, "install", "--dry-run", "--report", plan, "-r", PACK / "requirements.txt")
    wanted = ["{name}=={version}".format(**each["metadata"]) for each in json.loads(plan.read_bytes())["install"]]
    output(*pip, "download", "--no-deps", "--only-binary", ":all:", "--dest", folder / "wheels", "pillow", *wanted)
    # An installer that wants another version of anything that ComfyUI has finds one, as it would on the index.
    for name in own.keys() - {"pillow"}:
        installing.write_empty_wheel(folder / "wheels", name, "999")
    installing.publish(folder / "git")
    return folder


def install(comfyui, shop, folder, installer, versions):
    """The copy of ComfyUI and its Python, and the packages that were there and have changed."""
    root, python = folder / "ComfyUI", folder / "venv" / "bin" / "python"
    shutil.copytree(comfyui, root, ignore=lambda parent, _: NOT_SOURCE if Path(parent) == comfyui else ())
    shutil.copytree(shop / "venv", folder / "venv", symlinks=True)
    site = site_of(python)
    for name, version in versions.items():
        installing.record(site, name, version, installing.installed_in(site)[name].read_text("METADATA"))
    before = versions_in(site)

    (root / "custom_nodes").mkdir()
    (root / "user" / "__manager").mkdir(parents=True)
    (root / "user" / "__manager" / "config.ini").write_text(f"[default]\nuse_uv = {installer == 'uv'}\n")
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = ['{shop / 'wheels'}']\n")
    variables = {"PATH": os.environ["PATH"], "HOME": folder, "COMFYUI_PATH": root, "UV_CONFIG_FILE": folder / "uv.toml"}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": shop / "wheels"}
    serving = [*ISOLATED, sys.executable, PACK / "tests" / "support" / "loopback_only.py", shop / "git", "8000"]
    command = [python, "-m", "cm_cli", "install", f"http://127.0.0.1:8000/{PACK_NAME}.git", "--mode", "local"]
    said = output(*serving, *command, env=variables, cwd=folder)

    # cm-cli exits with 0 whatever fails.
    assert (root / "custom_nodes" / PACK_NAME / "requirements.txt").is_file(), said
    after = versions_in(site)
    for each in requirements_in(PACK / "requirements.txt"):
        assert each.name in after and each.specifier.contains(after[each.name]), said
    assert installing.installed_in(site)["optimum-quanto"].read_text("INSTALLER").strip() == installer
    assert "optimum-quanto" not in before
    return root, python, {name: after.get(name) for name in before if after.get(name) != before[name]}


def test_the_demo_runs_after_an_install_that_changes_nothing_of_comfyuis(comfyui, shop, tmp_path):
    root, python, changed = install(comfyui, shop, tmp_path, "uv", {})
    assert changed.keys() <= {"pillow"}
    if not CHROMIUM:
        skip_loudly("BROWSER TESTS SKIPPED: no Chromium on the PATH")
    with launch(root, python, root) as server, frontend(server) as page:
        open_template(page, "FLUX.2 trainer demo")
        page.evaluate(SET_WIDGETS, {"steps": 2, "sampling_steps": 1})
        assert "exception_message" not in page.evaluate(RUN)
        expect(status(page, "finished at step 2")).to_be_visible()
        assert list(server.run_folder("zorbl").glob("*-000002.safetensors"))


@pytest.mark.parametrize("installer", [pytest.param("uv", marks=pytest.mark.thorough), "pip"])
def test_an_old_rocm_torch_and_numpy_stay_and_only_pillow_is_raised(comfyui, shop, tmp_path, installer):
    assert install(comfyui, shop, tmp_path, installer, OLD_ROCM)[2].keys() == {"pillow"}
