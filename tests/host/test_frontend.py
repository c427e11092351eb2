"""The shipped workflows and the upload, in ComfyUI's frontend."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import (
    CHROMIUM,
    RUN,
    SET_WIDGETS,
    drop,
    frontend,
    get_center,
    open_template,
    open_templates,
    status,
)
from support.comfy import PACK, PACK_NAME
from support.graphs import TRAIN_WIDGETS
from support.photos import write_photos

from trainer_core.demo import toy

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="BROWSER TESTS SKIPPED: no Chromium on the PATH")

WORKFLOWS = sorted((PACK / "workflows").glob("*.json"), key=lambda path: path.name.lower())
GRID = PACK / "workflows" / "FLUX.2 checkpoint comparison grid.json"
DEV = PACK / "workflows" / "FLUX.2 dev LoRA training.json"
RENDER = PACK / "workflows" / "FLUX.2 dev render with your LoRA.json"
KLEIN = PACK / "workflows" / "FLUX.2 klein LoRA training.json"
DEMO = PACK / "workflows" / "FLUX.2 trainer demo.json"
TRAINING = DEV, KLEIN, DEMO
SMALL = {"resolution": 128, "width": 64, "height": 64, "sampling_steps": 1, "preview_prompts": "a cat"}
TRAINS_WIDGETS = """app.rootGraph.nodes.filter(node => node.type === "Flux2TrainerTrain")
    .flatMap(node => node.getLayoutWidgets()).map(widget => widget.name)"""
BYPASS = "types => app.rootGraph.nodes.filter(node => types.includes(node.type)).forEach(node => node.mode = 4)"
POINT_ON_NODE = """type => {
    const node = app.rootGraph.nodes.find(node => node.type === type);
    return app.canvasPosToClientPos([node.pos[0] + 100, node.pos[1] + 15]);
}"""
CONNECT_FOLDER = """([type, value]) => {
    const dataset = app.rootGraph.nodes.find(node => node.type === "Flux2TrainerDataset");
    const source = app.rootGraph.add(LiteGraph.createNode(type));
    source.pos = [-2000, 0];
    source.widgets[0].value = value;
    source.connect(0, dataset, dataset.findInputSlot("folder"));
}"""


def open_workflow(page, path):
    drop(page, [path], 900, 980)
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=path.stem)
    page.wait_for_function("app.rootGraph.nodes.some(node => node.type.startsWith('Flux2Trainer'))")
    page.wait_for_selector(".p-blockui-mask", state="detached")


def test_the_workflows_are_among_the_templates(server):
    assert set(server.get("/workflow_templates")[PACK_NAME]) == {path.stem for path in WORKFLOWS}


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_each_model_file_of_a_workflow_has_its_download_link(path):
    nodes = json.loads(path.read_text(encoding="utf-8"))["nodes"]
    notes = "".join(node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    for node in (node for node in nodes if "Lora" not in node["type"]):
        files = [value for value in node.get("widgets_values") or [] if str(value).endswith((".safetensors", ".gguf"))]
        links = node["properties"].get("models", [])
        assert files == [link["name"] for link in links]
        assert all(link["url"].endswith(f"/{link['name']}") and link["url"] in notes for link in links)


def test_a_new_user_finds_thumbnails_legible_nodes_help_and_the_cause_of_an_error(server):
    with frontend(server) as page:
        open_templates(page)
        for path in WORKFLOWS:
            thumbnail = page.get_by_test_id(f"template-workflow-{path.stem}").locator("img").first
            expect(thumbnail).to_have_js_property("naturalWidth", 512)
        page.keyboard.press("Escape")
        open_template(page, DEV.stem)
        assert not page.evaluate("app.canvas.low_quality || app.rootGraph.serialize().extra.flux2_trainer_view")

        page.evaluate(SET_WIDGETS, {"folder": "<b>nowhere"})
        page.evaluate(RUN)
        expect(page.locator(".f2t-error")).to_contain_text("<b>nowhere does not exist. Drop your photos")

        page.mouse.click(*page.evaluate(POINT_ON_NODE, "Flux2TrainerDataset"))
        page.get_by_test_id("info-button").click()
        expect(page.get_by_text("More in docs/datasets.md")).to_be_visible()

        page.evaluate("app.rootGraph.clear(); app.rootGraph.add(LiteGraph.createNode('Flux2TrainerDoctor')); 0")
        page.evaluate(RUN)
        expect(page.locator(".f2t-error")).to_have_count(0)
        with page.expect_download() as download:
            page.get_by_text("Download the report").dispatch_event("click")
        assert json.loads(download.value.path().read_bytes())["machine"]["comfyui"]


def test_the_demo_workflow_gives_the_command_lines_lesson():
    nodes = json.loads(DEMO.read_text(encoding="utf-8"))["nodes"]
    (values,) = [node["widgets_values"] for node in nodes if node["type"] == "Flux2TrainerTrain"]
    keys = ("name", "steps", "save_every", "learning_rate", "rank", "batch_size")
    assert values[:6] == [getattr(toy.LESSON, key) for key in keys]


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.thorough] * ("klein" in path.name)) for path in TRAINING],
)
def test_a_dropped_workflow_loads_whole_and_runs(server, path):
    earlier = len(server.log())
    with frontend(server, vue_nodes="klein" in path.name) as page:
        open_workflow(page, path)
        assert page.evaluate("app.rootGraph.nodes.every(node => node.type in LiteGraph.registered_node_types)")
        assert page.evaluate(TRAINS_WIDGETS) == [*TRAIN_WIDGETS[:6], "panel"]
        page.evaluate(SET_WIDGETS, SMALL | {"steps": 2, "name": path.stem})
        if has_no_previews := "klein" in path.name:  # as the workflow's note says to
            page.evaluate(BYPASS, ["Flux2TrainerPreviewSettings", "Flux2TrainerPreviewer"])
            page.evaluate(SET_WIDGETS, {"preview_prompts": ""})
        assert "exception_message" not in page.evaluate(RUN)
        expect(status(page, "finished at step 2")).to_be_visible()
        expected_forecast = f"Run trains nothing: {path.stem} is at step 2."
        expect(page.locator(".f2t-forecast")).to_contain_text(expected_forecast, timeout=30_000)
        page.set_viewport_size({"width": 1366, "height": 768})
        expect(page.locator(".f2t-controls")).to_be_in_viewport(ratio=0.99)
        if path == DEMO:
            expect(status(page, "Rendered 0 pictures")).to_be_in_viewport(ratio=0.99)
        page.set_viewport_size({"width": 1800, "height": 1050})
        if not has_no_previews:
            expect(page.locator(".f2t-thumbnail")).to_have_count(2)
            expect(status(page, "Rendered 0 pictures")).to_be_visible()  # Train's previews are the same cells
        if "dev" in path.name:
            open_workflow(page, GRID)
            values = {"folder": f"flux2-trainer/{path.stem}", "prompts": "", "strengths": "0.5, 1"}
            page.evaluate(SET_WIDGETS, SMALL | values)
            assert "exception_message" not in page.evaluate(RUN)
            expect(status(page, "Rendered 1 picture and took 2 from disk")).to_be_visible()
            assert list((server.root / "output" / "flux2-trainer").glob("grid*.png"))

            open_workflow(page, RENDER)
            lora = str(Path("flux2-trainer", path.stem, f"{path.stem}-000002.safetensors"))
            page.evaluate(SET_WIDGETS, {"lora_name": lora, "width": 64, "height": 64, "steps": 1})
            assert "exception_message" not in page.evaluate(RUN)
            assert list((server.root / "output").glob("ComfyUI*.png"))
            assert "not loaded" not in server.log()[earlier:]
    assert (server.run_folder(path.stem) / f"{path.stem}-000002.safetensors").exists()


@pytest.mark.parametrize("vue_nodes", [False, True])
def test_photos_dropped_on_the_dataset_node_are_uploaded(server, tmp_path, vue_nodes):
    photos, name = write_photos(tmp_path / "holiday"), f"dropped {vue_nodes}"
    folder = server.root / "input" / name
    (photos / "notes.pdf").touch()
    (photos / "<img src=x> 猫.txt").write_text("text")
    with frontend(server, vue_nodes) as page:
        open_workflow(page, TRAINING[0])
        page.evaluate(SET_WIDGETS, {"folder": name})
        point = page.evaluate(POINT_ON_NODE, "Flux2TrainerDataset")
        drop(page, photos.iterdir(), *get_center(status(page, "Drop photos")))
        expect(status(page, f"Uploaded 9 of 10 to {name}. Not uploaded: notes.pdf: not an image")).to_be_visible()
        assert {p.name: p.read_bytes() for p in folder.iterdir()} == {
            p.name: p.read_bytes() for p in photos.iterdir() if p.suffix != ".pdf"
        }

        corrected_caption = tmp_path / "Coffee.txt"
        corrected_caption.write_text("edited")
        for answer, shown in (("Cancel", "Nothing was uploaded"), ("Overwrite", "Replaced coffee.txt")):
            assert (folder / "coffee.txt").read_text() != "edited"
            drop(page, [corrected_caption], *point)
            page.get_by_role("dialog").get_by_role("button", name=answer).click()
            expect(status(page, shown)).to_be_visible()
            expect(page.get_by_role("dialog")).to_have_count(0)
        assert [path.read_text() for path in folder.glob("?offee.txt")] == ["edited"]

        linked_directory = server.root / "input" / f"linked {vue_nodes}"
        page.evaluate(CONNECT_FOLDER, ["PrimitiveString", linked_directory.name])
        (linked_directory / "holiday" / "rocket.jpg").mkdir(parents=True)  # makes the upload of this image fail
        drop(page, [photos], *point)
        expect(status(page, f"Uploaded 8 of 10 to {linked_directory.name}.")).to_contain_text(
            "Not uploaded: holiday/rocket.jpg"
        )
        drop(page, [corrected_caption], *point)
        page.get_by_role("dialog").get_by_role("button", name="Overwrite").click()
        expect(status(page, "Replaced holiday/coffee.txt")).to_be_visible()
        assert (linked_directory / "holiday" / "coffee.txt").read_text() == "edited"

        expect(page.get_by_role("dialog")).to_have_count(0)
        page.evaluate(CONNECT_FOLDER, ["StringConcatenate", "computed"])
        drop(page, [corrected_caption], *point)
        expect(status(page, "Nothing was uploaded: another node computes folder")).to_be_visible()
