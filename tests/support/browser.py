"""ComfyUI's own frontend in Chromium."""

import shutil
from contextlib import contextmanager

import requests
from playwright.sync_api import sync_playwright

from .comfy import PACK_NAME

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]
ADD_TRAIN_NODE = """name => {
    app.rootGraph.clear();
    const node = LiteGraph.createNode("Flux2TrainerTrain");
    app.rootGraph.add(node);
    node.widgets[0].value = name;
}"""
LOOK_AT_PANEL = """zoom => {
    const node = window.train = app.canvas.graph.nodes.find(node => node.type === "Flux2TrainerTrain");
    app.canvas.ds.scale = zoom;
    app.canvas.ds.offset = [400 / zoom - node.pos[0], 1000 / zoom - node.pos[1] - node.size[1]];
    app.canvas.setDirty(true, true);
}"""
SET_WIDGETS = """values => app.rootGraph.nodes
    .flatMap(node => node.widgets ?? []).filter(widget => widget.name in values)
    .forEach(widget => widget.value = values[widget.name])"""
GET_WIDGET_CENTER = """name => {
    app.canvas.draw(true, true);
    const node = app.rootGraph.nodes.find(node => node.widgets?.some(widget => widget.name === name && widget.last_y));
    const widget = node.widgets.find(widget => widget.name === name);
    return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + widget.last_y + 10]);
}"""
RUN = """() => new Promise(done => {
    for (const kind of ["execution_success", "execution_error"]) app.api.addEventListener(kind, e => done(e.detail));
    app.queuePrompt(0, 1);
})"""


def wait_until_ready(page):
    page.wait_for_function(
        "window.app?.extensionManager && !!window.LiteGraph?.registered_node_types.Flux2TrainerTrain"
    )
    page.wait_for_function("window.app.extensionManager.workflow.activeWorkflow")
    page.wait_for_selector(".p-blockui-mask", state="detached")


@contextmanager
def frontend(server, vue_nodes=False):
    settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": vue_nodes, "Comfy.Minimap.Visible": False}
    requests.post(f"{server.url}/settings", json=settings).raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1800, "height": 1050})
        page.goto(server.url)
        wait_until_ready(page)
        yield page
        browser.close()


def status(page, text):
    return page.locator(".flux2-trainer-status", has_text=text)


def open_templates(page):
    page.get_by_role("button", name="Templates").click()
    page.get_by_role("dialog").get_by_text(PACK_NAME).first.click()


def open_template(page, name):
    open_templates(page)
    page.get_by_test_id(f"template-workflow-{name}").click()
    page.wait_for_function("app.rootGraph.nodes.some(node => node.type === 'Flux2TrainerPreviewSettings')")
    page.get_by_role("dialog").wait_for(state="detached")
    page.wait_for_selector(".p-blockui-mask", state="detached")


def drop(page, paths, x, y):
    """As the browser delivers files that are dragged from the desktop."""
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": x, "y": y, "data": data})


def get_center(locator):
    locator.hover(trial=True)  # waits until it has stopped moving
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click_widget(page, name):
    """Click the middle of the first visible widget called `name`, on the canvas or on a Vue node."""
    if page.evaluate("LiteGraph.vueNodesMode"):
        page.mouse.click(*get_center(page.get_by_label(name, exact=True).first))
    else:
        page.mouse.click(*page.evaluate(GET_WIDGET_CENTER, name))


def type_into_widget(page, name, text):
    click_widget(page, name)
    page.wait_for_function("document.activeElement.tagName === 'INPUT'")
    page.keyboard.press("Control+a")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def choose_in_widget(page, name, option):
    click_widget(page, name)
    page.locator(".litecontextmenu, [role=listbox]").get_by_text(option, exact=True).click()


def reload_page(page):
    page.reload()
    wait_until_ready(page)
    page.wait_for_function("app.rootGraph.nodes.some(node => node.type.startsWith('Flux2Trainer'))")


def look_at_panel(page, zoom=1):
    """The Train node is `train` in the page afterwards."""
    page.evaluate(LOOK_AT_PANEL, zoom)


def add_train_node(page, name):
    page.evaluate(ADD_TRAIN_NODE, name)
    look_at_panel(page)
