"""The render templates and their loaders."""

import json

import pytest
from playwright.sync_api import expect
from support import models
from support.browser import CHROMIUM, RUN, SET_WIDGETS, frontend, open_templates
from support.comfy import PACK
from support.graphs import node
from support.loras import random_lora, write_lora
from support.transformers import DEV, KLEIN

from trainer_core.weights.architecture import FAMILIES

KLEIN_TEMPLATE = "FLUX.2 klein render with your LoRA"


@pytest.mark.parametrize("family", ["dev", "klein"])
def test_render_template_uses_the_checked_loaders(family):
    workflow = json.loads((PACK / "workflows" / f"FLUX.2 {family} render with your LoRA.json").read_bytes())
    assert {"Flux2TrainerLoadModel", "Flux2TrainerLoadLora"} <= {entry["type"] for entry in workflow["nodes"]}


def test_loaders_accept_newer_comfyui_keywords_and_reject_another_models_lora(server):
    graph = {
        "model": node("Flux2TrainerLoadModel", model=models.DEV_GGUF),
        "lora": node("Flux2TrainerLoadLora", model=["model", 0], lora_name="loader.safetensors", strength=1.0),
        "call": node("ProbeFusedModelOptions", model=["lora", 0]),
        "change": node("PreviewAny", source=["call", 0]),
    }
    path = write_lora(server.root / "models" / "loras" / "loader.safetensors", random_lora(DEV))
    assert list(server.run(graph).outputs["change"]["text"]) == ["0.0"]
    write_lora(path, random_lora(FAMILIES["toy"].architecture))
    assert "loader.safetensors was not applied" in server.queue(graph).fail()
    server.forget()


@pytest.mark.thorough
@pytest.mark.skipif(not CHROMIUM, reason="BROWSER TESTS SKIPPED: no Chromium on the PATH")
def test_klein_template_renders_and_names_a_lora_for_another_model(server):
    write_lora(server.root / "models" / "loras" / "for klein.safetensors", random_lora(KLEIN))
    write_lora(server.root / "models" / "loras" / "for toy.safetensors", random_lora(FAMILIES["toy"].architecture))
    with frontend(server) as page:
        open_templates(page)
        page.get_by_test_id(f"template-workflow-{KLEIN_TEMPLATE}").click()
        page.wait_for_function("app.rootGraph.nodes.some(node => node.type === 'CFGGuider')")
        page.get_by_role("dialog").wait_for(state="detached")
        values = {"width": 64, "height": 64, "steps": 1, "filename_prefix": "klein"}
        page.evaluate(SET_WIDGETS, values | {"lora_name": "for klein.safetensors"})
        assert "exception_message" not in page.evaluate(RUN)
        assert list((server.root / "output").glob("klein*.png"))

        page.evaluate(SET_WIDGETS, {"lora_name": "for toy.safetensors"})
        page.get_by_test_id("queue-button").click()
        expect(page.locator(".f2t-error")).to_contain_text("for toy.safetensors was not applied", timeout=30_000)
    server.forget()
