// Our own elements among a node's widgets. They hold no value, so they are in neither the prompt nor the workflow.
import { app } from "../../scripts/app.js";

const elements = new WeakMap();

export function addElement(node, name, element, options) {
  element.dataset.flux2Trainer = name;
  node.addDOMWidget(name, `flux2_trainer_${name}`, element, { ...options, serialize: false }).serialize = false;
  elements.set(node, element);
  // The element covers the canvas, whose drag events ComfyUI uses to find the node under a drop.
  element.ondragover = (event) => {
    event.preventDefault();
    app.dragOverNode = node.onDragOver?.(event) ? node : null;
  };
  element.ondragleave = () => (app.dragOverNode = null);
}

// Undo makes all nodes anew, but a Vue node goes on showing the element of the one that it replaced.
export function replaceStaleElement(node) {
  const element = elements.get(node);
  if (!element || element.isConnected) return;
  const selector = `[data-node-id="${CSS.escape(node.id)}"] [data-flux2-trainer="${element.dataset.flux2Trainer}"]`;
  document.querySelector(selector)?.replaceWith(element);
}
