// Puts the panel on each Train node, and keeps those in sight up to date.
import { app } from "../../scripts/app.js";
import { addElement, replaceStaleElement } from "./elements.js";
import { make } from "./panel/dom.js";
import { Panel } from "./panel/panel.js";
import { displayStatusWith } from "./status.js";

const [WIDTH, HEIGHT] = [480, 470];
const TICK_MS = 250;
const STYLE_SHEETS = ["./uplot/uPlot.min.css", "./panel/panel.css"];
const panels = new WeakMap();
let awake = [];

// One timer serves all panels. ComfyUI does not tell a node when its subgraph or workflow is put away.
function tick() {
  const nodes = document.hidden ? [] : (app.canvas.graph?.nodes ?? []);
  nodes.forEach(replaceStaleElement);
  const inSight = nodes.map((node) => panels.get(node)).filter((panel) => panel?.element.offsetParent);
  for (const panel of awake) if (!inSight.includes(panel)) panel.rest();
  for (const panel of (awake = inSight)) panel.tick();
}

// Over the panel the wheel moves the canvas, as it does over the rest of the node, unless there is text to scroll.
function passWheelOn(event) {
  const text = event.target.closest(".f2t-scrolls");
  if (!event.ctrlKey && text && text.scrollHeight > text.clientHeight) return;
  event.preventDefault();
  app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
}

app.registerExtension({
  name: "flux2_trainer.panel",
  async init() {
    const links = STYLE_SHEETS.map((path) =>
      make("link", "", { rel: "stylesheet", href: new URL(path, import.meta.url) }),
    );
    document.head.append(...links);
    await Promise.all(links.map((link) => new Promise((done) => (link.onload = link.onerror = done))));
  },
  setup() {
    setInterval(tick, TICK_MS);
  },
  nodeCreated(node) {
    if (node.comfyClass !== "Flux2TrainerTrain") return;
    const panel = new Panel(node);
    panel.element.onwheel = passWheelOn;
    addElement(node, "panel", panel.element, { hideOnZoom: false, getMinHeight: () => HEIGHT });
    node.setSize([WIDTH, node.computeSize()[1]]);
    panels.set(node, panel);
    displayStatusWith(node, (status) => panel.setNodeStatus(status));
  },
});
