"""The Train node's panel in Chromium. One server and one page serve all tests, and the last restarts the server."""

import io
import json
import re
import shutil
import subprocess
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from PIL import Image
from playwright.sync_api import expect
from support import graphs
from support.browser import (
    CHROMIUM,
    SET_WIDGETS,
    add_train_node,
    choose_in_widget,
    click_widget,
    frontend,
    look_at_panel,
    reload_page,
    status,
    type_into_widget,
)
from support.comfy import serve
from support.loras import random_lora, write_lora
from support.run_folders import START, WrittenRun
from support.waiting import wait_for

from trainer_core.demo import toy
from trainer_core.events import read_events
from trainer_core.migrations import upgrade_manifest
from trainer_core.monitor.telemetry import Log
from trainer_core.previews.settings import DEV
from trainer_core.weights.base import open_base

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="BROWSER TESTS SKIPPED: no Chromium on the PATH")
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=window.hacked=1> 猫"
SAVED = "async () => [(await app.graphToPrompt()).output, train.serialize().widgets_values, train.properties]"
OPEN_GRAPH = """async ([graph, name]) => {
    await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
    await app.loadApiJson(graph, name);
    app.rootGraph.nodes.forEach((node, index) => node.setPos(150 + 420 * index, 150));
    Object.assign(app.canvas.ds, { scale: 0.9, offset: [0, 0] });
    app.canvas.setDirty(true, true);
}"""
INSERT_UNKNOWN_DATASET = """() => {
    const dataset = app.rootGraph.add(LiteGraph.createNode("Flux2TrainerDatasetFromImages"));
    dataset.setPos(-5000, 0);
    dataset.connect(0, app.rootGraph.nodes.find(node => node.type === "Flux2TrainerCache"), 0);
}"""
RELOAD_GRAPH = "app.loadGraphData(app.rootGraph.serialize(), true, false, app.extensionManager.workflow.activeWorkflow)"


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    with serve(comfyui, tmp_path_factory.mktemp("panel"), with_gguf=False) as running:
        yield running


@pytest.fixture(scope="module")
def page(server):
    with frontend(server) as page:
        errors, addresses = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
    assert not errors
    assert not [address for address in addresses if not address.startswith((server.url, "data:", "blob:"))]


@pytest.fixture(scope="module")
def written(server):
    """100 steps whose loss is a hundredth of the step, with a stall, and previews whose colour tells their step."""
    run = WrittenRun.create(server.run_folder("written"))
    run.log("plan", message=f"Plan: {MARKUP}")
    run.log("probe", message="Folded padding.")
    run.log("phase", phase="train", message="Training")
    for step in range(1, 101):
        run.train(step, step, 500, loss=step / 100)
    run.save(100, 0.25)
    for step, colour in ((100, "blue"), (0, "red"), (50, "lime")):
        run.preview(step, {MARKUP: colour, "second": "yellow" if step == 50 else "black"}, quick=step == 50)
    run.watch(0, 401, [range(100, 200)])
    run.log("verdict", kind="stall", start=START + 100, end=None, message=f"Stalled. {MARKUP}")
    run.log("verdict", kind="stall", start=START + 100, end=START + 200, message="It is over.")
    run.log("burst", start=START + 280, end=START + 320, dud=False, message="77 TFLOP/s")
    return run


def set_setting(page, key, value):
    page.evaluate("([key, value]) => app.extensionManager.setting.set(key, value)", [key, value])


def part(page, name):
    return page.locator(f".f2t-{name}:visible")


def button(page, name):
    return page.locator(".f2t-panel, .f2t-compare").get_by_role("button", name=name, exact=True)


def spot(element, across, down=0.5):
    element.hover(trial=True)  # waits until it has stopped moving
    box = element.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def colour_at(page, x, y):
    return Image.open(io.BytesIO(page.screenshot(clip={"x": x, "y": y, "width": 1, "height": 1}))).getpixel((0, 0))[:3]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def in_plot(page, across):
    part(page, "plots").hover(trial=True)
    expect(part(page, "lane").first).to_be_visible()
    box = page.evaluate("document.querySelector('.f2t-lane .u-over').getBoundingClientRect().toJSON()")
    return box["x"] + across * box["width"], box["y"] + 0.85 * box["height"]


@pytest.mark.parametrize(("vue_nodes", "palette"), [(True, "light"), (False, "dark")])
def test_charts_and_previews_show_the_run_folder(page, written, vue_nodes, palette):
    set_setting(page, "Comfy.VueNodes.Enabled", vue_nodes)
    set_setting(page, "Comfy.ColorPalette", palette)
    add_train_node(page, "written")
    before = page.evaluate(SAVED)
    assert "panel" not in next(iter(before[0].values()))["inputs"]
    assert len(before[1]) == len(next(iter(before[0].values()))["inputs"])
    with written.locked("owner"):
        expect(part(page, "headline")).to_have_text("Training100 / 500written")
        expect(page.locator(".f2t-figures dd")).to_have_text(["0.9182", "0.2500", "9.00 s", "21.0 GiB", "1 h 0 min"])
        expect(part(page, "notes")).to_have_text(f"Plan: {MARKUP}\nFolded padding.")
        expect(button(page, "Preview now")).to_be_disabled()

    for zoom, step in ((0.5, 80), (1.5, 30)):
        look_at_panel(page, zoom)
        page.mouse.move(*in_plot(page, step / 100))
        expect(part(page, "legend")).to_have_text(re.compile(f"^Loss0.{step}00.*Step {step}$"))
    drag(page, in_plot(page, 0.205), in_plot(page, 0.395))
    page.mouse.move(*in_plot(page, 0.25))
    expect(part(page, "place")).to_have_text("Step 25")
    page.mouse.move(*in_plot(page, 0.9))
    expect(part(page, "place")).to_have_text("Step 38")
    button(page, "Show all").click()
    page.mouse.move(*in_plot(page, 0.9))
    expect(part(page, "place")).to_have_text("Step 90")

    page.get_by_role("tab", name="Speed").click()
    expect(part(page, "entry")).to_have_text(["Step time", "VRAM"])
    page.get_by_role("tab", name="GPU").click()
    expect(part(page, "entry")).to_have_text(["Power", "Clock", "Step time", "Stall", "Burst"])
    expect(part(page, "notes")).to_contain_text(f"Stalled. {MARKUP}\nIt is over.")
    healthy, stalled, burst = (colour_at(page, *in_plot(page, across)) for across in (0.1, 0.375, 0.75))
    assert max(healthy) - min(healthy) < 8 and stalled[0] > stalled[2] + 20 and burst[2] > burst[0] + 20
    page.mouse.move(*in_plot(page, 0.375))
    expect(part(page, "legend")).to_have_text(re.compile(r"^2\d\d W3,\d{3} MHz70.0 sStall"))
    page.get_by_role("tab", name="Log").click()
    expect(part(page, "log")).to_contain_text(f"Stalled. {MARKUP}")

    expect(part(page, "thumbnail")).to_have_text(["100", "50quick", "No LoRA"])
    part(page, "thumbnail").first.click()
    stage = part(page, "stage")

    def sides_become(*colours):
        wait_for(lambda: tuple(colour_at(page, *spot(stage, x, 0.8)) for x in (0.2, 0.4, 0.8)) == colours, 20)

    red, lime, blue = (255, 0, 0), (0, 255, 0), (0, 0, 255)
    expect(part(page, "tag")).to_have_text(["A: No LoRA", "B: Step 100"])
    sides_become(red, red, blue)
    page.get_by_role("combobox", name="A", exact=True).select_option(label="Step 50 · quick")
    drag(page, spot(stage, 0.5), spot(stage, 0.3))
    sides_become(lime, blue, blue)
    page.keyboard.press("End")
    page.keyboard.press("Delete")
    part(page, "compare").get_by_label("Prompt").select_option(label="second")
    sides_become(*[(255, 255, 0)] * 3)
    button(page, "Actual size").click()
    assert stage.bounding_box()["width"] == 384
    button(page, "Close").click()
    expect(page.locator(".f2t-compare")).to_have_count(0)

    part(page, "strip").get_by_label("Prompt").select_option(label="second")
    wait_for(lambda: colour_at(page, *spot(part(page, "thumbnail").last, 0.5)) < (9, 9, 9), 20)
    assert page.evaluate(SAVED) == before and not page.evaluate("window.hacked")


def test_undo_leaves_a_vue_node_with_a_working_panel(page, written):
    set_setting(page, "Comfy.VueNodes.Enabled", True)
    remember = "app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()"
    add_train_node(page, "written")
    page.evaluate(f"{remember}; train.widgets[0].value = 'other'; {remember}")
    expect(part(page, "doing")).to_have_text("Not trained yet")
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    expect(part(page, "doing")).to_have_text("Stopped at step 100 of 500")
    set_setting(page, "Comfy.VueNodes.Enabled", False)


def test_the_panel_follows_the_name_and_its_runs(page, server):
    add_train_node(page, "cat")
    expect(part(page, "doing")).to_have_text("Not trained yet")
    first = WrittenRun.create(server.run_folder("cat"))
    first.save(0)
    first.train(1, 7, 9)
    expect(part(page, "doing")).to_have_text("Interrupted at step 7, saved at 0")
    expect(button(page, "Stop")).to_be_disabled()

    second = WrittenRun.create(server.run_folder("cat-2"), "cat")
    with second.locked("owner"):  # as the command line holds it
        second.log("verdict", kind="thermal", start=START, end=None, message="Too hot.")
        expect(part(page, "alert")).to_have_text("Too hot.")
        second.log("error", message=MARKUP)
    expect(part(page, "alert")).to_have_text(MARKUP)
    part(page, "runs").select_option("cat")
    expect(part(page, "doing")).to_contain_text("Interrupted")
    page.evaluate("train.widgets[0].value = 'dog'")
    expect(part(page, "doing")).to_have_text("Not trained yet")
    page.evaluate("""() => {
        const text = app.rootGraph.add(LiteGraph.createNode("PrimitiveString"));
        text.widgets[0].value = "cat";
        text.connect(0, train, train.findInputSlot("name"));
    }""")
    expect(part(page, "doing")).to_have_text("Failed at step 0")


def test_a_panel_out_of_sight_leaves_nothing_behind(page, written):
    devtools = page.context.new_cdp_session(page)

    def plots_listening():
        window = devtools.send("Runtime.evaluate", {"expression": "window"})["result"]["objectId"]
        listeners = devtools.send("DOMDebugger.getEventListeners", {"objectId": window})["listeners"]
        return sum(listener["type"] == "dppxchange" for listener in listeners) - 1

    def hide_tab(is_hidden):
        page.evaluate("value => Object.defineProperty(document, 'hidden', {value, configurable: true})", is_hidden)

    add_train_node(page, "written")
    wait_for(lambda: plots_listening() == 1)
    hide_tab(True)
    wait_for(lambda: plots_listening() == 0)
    hide_tab(False)
    wait_for(lambda: plots_listening() == 1)
    page.evaluate("void (window.outer = app.rootGraph.convertToSubgraph(new Set([train])))")
    wait_for(lambda: plots_listening() == 0)
    page.evaluate("app.canvas.openSubgraph(outer.subgraph, outer.node)")
    look_at_panel(page)
    expect(part(page, "doing")).to_have_text("Stopped at step 100 of 500")
    page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")
    wait_for(lambda: plots_listening() == 0)

    add_train_node(page, "written")
    wait_for(lambda: plots_listening() == 1)
    page.evaluate("app.rootGraph.remove(train)")
    wait_for(lambda: plots_listening() == 0)
    with page.expect_request(re.compile("flux2_trainer/run\\?")) as request:
        add_train_node(page, "another")
    assert parse_qs(urlsplit(request.value.url).query)["name"] == ["another"]


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.thorough)], ids=["canvas", "vue"])
def vue_nodes(page, request):
    set_setting(page, "Comfy.VueNodes.Enabled", request.param)
    yield request.param
    set_setting(page, "Comfy.VueNodes.Enabled", False)


def open_graph(page, graph, name):
    """Open an API prompt in a new workflow tab, with its nodes side by side."""
    page.evaluate(OPEN_GRAPH, [graph, name])


def switch_tab(page, name):
    page.locator(".workflow-tab", has_text=name).click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)


def get_prompt_inputs(page):
    (node,) = page.evaluate("async () => (await app.graphToPrompt()).output").values()
    return node["inputs"]


def test_float_widget_keeps_the_typed_value(page, vue_nodes):
    add_train_node(page, "typed")
    for text, displayed in (("2.5e-6", "0.0000025"), ("1e-7", "0.0000001")):
        type_into_widget(page, "learning_rate", text)
        assert get_prompt_inputs(page)["learning_rate"] == float(text)
        assert page.evaluate("train.widgets[3]._displayValue") == displayed


def test_preset_fills_the_widgets(page, vue_nodes):
    def get_values():
        inputs = get_prompt_inputs(page)
        return [inputs[key] for key in ("preset", "flip", "caption_dropout", "ema")]

    open_graph(page, {f"options {vue_nodes}": graphs.node("Flux2TrainerOptions", ema=0.5)}, f"preset {vue_nodes}")
    choose_in_widget(page, "preset", "style")
    assert get_values() == ["none", True, 0.1, 0.5]
    if vue_nodes:
        page.get_by_role("switch", name="flip").click()
    else:
        click_widget(page, "flip")
    page.evaluate(RELOAD_GRAPH)
    assert get_values() == ["none", False, 0.1, 0.5]
    choose_in_widget(page, "preset", "edit")
    assert get_values() == ["none", False, 0, 0.5]

    # As 0.2.0 saved it: a preset, and widgets at their defaults.
    page.evaluate(SET_WIDGETS, {"preset": "style", "warmup_steps": 0, "timesteps": "shifted", "ema": 0})
    page.evaluate("delete app.rootGraph.nodes[0].properties.applied_preset")
    page.evaluate(RELOAD_GRAPH)
    assert get_values() == ["none", True, 0.1, 0.99]


def test_node_text_stays_with_its_workflow(page, server, vue_nodes):
    lora = random_lora(open_base(toy.MODEL).architecture)
    write_lora(server.root / "models" / "loras" / "tabs" / "owl.safetensors", lora)
    server.forget()
    page.evaluate("app.refreshComboInNodes()")
    graph = {
        "1": graphs.grid(["2", 0], prompts="owl") | {"_meta": {"title": "Grid"}},
        "2": graphs.checkpoints("tabs"),
        "3": graphs.node("Flux2TrainerDemo"),
        "4": graphs.preview_settings(["3", 2], sampling_steps=1000, kind=DEV),
    }
    graph["1"]["inputs"] |= {"previews": ["4", 0], "model": ["3", 3]}
    idle_tab, running_tab = f"idle {vue_nodes}", f"running {vue_nodes}"
    open_graph(page, graph, idle_tab)
    open_graph(page, graph, running_tab)
    page.get_by_test_id("queue-button").click()
    expect(status(page, "Rendering")).to_be_visible()
    switch_tab(page, idle_tab)
    page.get_by_role("button", name="Cancel current run").click()
    wait_for(lambda: not server.get("/queue")["queue_running"])
    expect(page.locator(".flux2-trainer-status")).to_have_text([""] * 4)

    switch_tab(page, running_tab)
    expect(status(page, "Cancelled")).to_have_count(1)
    expect(status(page, "20 to train on")).to_have_count(1)

    # The error is raised while the page is disconnected, and is read from the history after the reload.
    page.evaluate(SET_WIDGETS, {"checkpoints": "nonsense"})
    page.evaluate("app.api.clientId = 'disconnected'; app.queuePrompt(0, 1)")
    wait_for(lambda: not any(server.get("/queue").values()))
    reload_page(page)
    expect(part(page, "error")).to_contain_text("nonsense")
    expect(status(page, "nonsense")).to_have_count(1)
    expect(status(page, "20 to train on")).to_have_count(1)
    switch_tab(page, idle_tab)
    expect(part(page, "error")).to_have_count(0)
    expect(page.locator(".flux2-trainer-status")).to_have_text([""] * 4)


def test_strip_keeps_previews_of_earlier_settings(page, server, vue_nodes):
    run = WrittenRun.create(server.run_folder(f"groups {vue_nodes}"))
    run.preview(0, {"owl": "red"}, group="96x96")
    run.preview(10, {"owl": "red"}, group="96x96")
    run.preview(20, {"owl": "blue"}, group="128x128")
    run.preview(10, {"fox": "lime"}, group="96x96")
    add_train_node(page, run.folder.name)
    expect(part(page, "thumbnail")).to_have_text(["10", "No LoRA"])
    part(page, "strip").get_by_label("Prompt").select_option(label="fox")
    expect(part(page, "thumbnail")).to_have_text(["10"])
    part(page, "strip").get_by_label("Preview settings").select_option(label="128x128")
    expect(part(page, "thumbnail")).to_have_text(["20"])


def test_run_list_shows_the_stored_reason_and_file_problems(page, server):
    reason = f"differs from siblings in the captions {MARKUP}"
    second = WrittenRun.create(server.run_folder("siblings-2"), "siblings")
    manifest = upgrade_manifest(json.loads(second.definition_path.read_text()))
    second.definition_path.write_text(json.dumps(manifest | {"format_version": 2, "reason": reason}))
    second.train(310, 310, 310)
    second.save(310)
    second.log("end", step=310, message="Finished at step 310.")
    second.settings_path.write_text("steps = 400")  # a later start that was cancelled while it loaded
    second.lora_path("siblings", 5).write_bytes(b"truncated")
    WrittenRun.create(server.run_folder("siblings")).train(1, 1, 1)
    add_train_node(page, "siblings")
    expect(part(page, "runs").locator("option")).to_have_text(["siblings", f"siblings-2 · {reason}"])

    part(page, "runs").click()
    page.keyboard.press("End")
    page.keyboard.press("Enter")

    expect(part(page, "notes")).to_contain_text(f"siblings-2 {reason}.")
    expect(part(page, "notes")).to_contain_text("siblings-000005.safetensors is truncated or corrupted.")
    expect(part(page, "doing")).to_have_text("Stopped at step 310 of 400")


def test_only_a_put_from_this_site_presses_a_button(server, written):
    address, file = f"{server.url}/flux2_trainer/run/request?run=written&action=stop", written.folder / "STOP_NOW"
    assert "not being trained" in requests.put(address).json()["error"]
    with written.locked("owner"):
        refused = [requests.get(address), requests.post(address)]
        refused.append(requests.put(address, headers={"Sec-Fetch-Site": "cross-site"}))
        assert not any(response.ok for response in refused) and not file.exists()
        assert requests.put(address).ok and written.take_request(file.name)
    for query in ("run/preview?run=written&file=events.jsonl", "run?name=written&view=x", "run?since=x"):
        assert requests.get(f"{server.url}/flux2_trainer/{query}").status_code == 400


def assert_forecast_follows_the_workflow(page, server, run):
    forecast = page.locator(".f2t-forecast").first
    expect(forecast).to_contain_text("depends on the output of Concatenate")
    page.evaluate("train.widgets[0].value = 'real'; train.disconnectInput(train.findInputSlot('name'))")
    expect(forecast).to_have_text(f"Run continues real from step {run.step:,} to 100,000.")

    type_into_widget(page, "learning_rate", "0.02")
    expect(forecast).to_contain_text("Run starts a new run, real-2, at step 0: it differs from real in learning_rate")
    caption_path = server.root / "input" / "flux2-trainer-demo" / "night-left-1.txt"
    caption = caption_path.read_text()
    caption_path.write_text("[trigger], edited")
    type_into_widget(page, "learning_rate", "0.01")
    expect(forecast).to_have_text(re.compile("differs from real in the captions.$"))
    caption_path.write_text(caption)

    page.evaluate(INSERT_UNKNOWN_DATASET)
    expect(forecast).to_contain_text(f"from step {run.step:,} to 100,000. This assumes that Cache's inputs")

    type_into_widget(page, "steps", "1")
    expect(forecast).to_contain_text(f"Run trains nothing: real is at step {run.step:,}.")
    assert not server.run_folder("real-2").exists()


def test_the_buttons_lose_no_step_and_the_panel_outlives_page_and_server(page, server, comfyui):
    run = WrittenRun(server.run_folder("real"))

    def events(kind):
        return [event for event in read_events(run.events_path) if event["event"] == kind]

    graph = graphs.toy_previews({"every": 100_000}, name=["name", 0], steps=100_000, save_every=100_000)
    graph["name"] = graphs.node("StringConcatenate", string_a="re", string_b="al", delimiter="")  # unknown to the page
    graph["next"] = graphs.train(["demo", 1], run=["train", 0], steps=100_001)
    page.evaluate("graph => app.loadApiJson(graph, 'real')", graph)
    page.evaluate("app.rootGraph.nodes.findLast(node => node.type === 'Flux2TrainerTrain').pos = [9000, 0]")
    look_at_panel(page)
    page.evaluate("app.queuePrompt(0, 1)")
    expect(part(page, "doing")).to_have_text("Training", timeout=120_000)
    WrittenRun.create(server.run_folder("real-9"), "real")
    part(page, "runs").select_option("real-9")
    step_count = len(events("step"))
    wait_for(lambda: len(events("step")) > step_count + 15)
    expect(part(page, "runs")).to_have_value("real-9")
    part(page, "runs").select_option("real")
    expect(part(page, "doing")).to_have_text("Training")
    shutil.rmtree(server.run_folder("real-9"))
    button(page, "Save now").click()
    (saved,) = wait_for(lambda: run.lora_steps("real"))

    reload_page(page)
    look_at_panel(page)
    expect(part(page, "notes")).to_contain_text(events("plan")[0]["message"])
    button(page, "Preview now").click()
    expect(part(page, "thumbnail")).to_have_count(2, timeout=120_000)
    previewed = events("preview")[-1]["step"]
    expect(part(page, "thumbnail")).to_have_text([f"{previewed:,}", "No LoRA"])
    wait_for(lambda: events("step")[-1]["step"] > previewed >= saved)
    button(page, "Burst now").click()
    wait_for(lambda: any(sample.phase == "burst" for sample in Log(run.folder)))
    expect(button(page, "Bursting…")).to_be_disabled()
    button(page, "Stop").click()
    expect(part(page, "doing")).to_contain_text("Stopped at step")
    assert [event["step"] for event in events("step")] == list(range(1, run.step + 1))
    assert run.lora_steps("real")[-1] == run.step
    stopped = f"Stopped at step {run.step:,} of 100,000"
    expect(part(page, "doing")).to_have_text(stopped)
    assert [event["reason"] for event in events("burst")] == ["manual"]
    assert_forecast_follows_the_workflow(page, server, run)

    server.process.kill()
    expect(part(page, "alert")).to_contain_text("ComfyUI does not answer")
    server.process = subprocess.Popen(server.process.args, cwd=comfyui, stderr=subprocess.DEVNULL)
    try:
        wait_for(server.is_up)
        expect(part(page, "alert")).to_have_count(0)
        expect(part(page, "doing")).to_have_text(stopped)
        page.mouse.move(*in_plot(page, 0.999))
        expect(part(page, "legend")).to_contain_text(f"Held out{events('checkpoint')[-1]['held_out_loss']:#.4g}")

        page.evaluate(
            "app.rootGraph.nodes.find(node => node.type === train.type && node !== train).pos = [...train.pos]"
        )
        look_at_panel(page)
        expect(page.locator(".f2t-doing")).to_have_text([stopped] * 2)  # the chained node's own name is my_lora
    finally:
        server.process.kill()
        server.process.wait()
