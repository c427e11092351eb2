// The lines of text at the foot of our nodes: progress while one runs, and its result afterwards.
import { app } from "../../scripts/app.js";
import { addElement } from "./elements.js";
import { renderErrorBox } from "./error_box.js";
import { reportLink } from "./report.js";
import { getActiveWorkflowState, getExecutionId, iterateNodes, saveWorkflowStates } from "./workflow_state.js";

const RENDER_INTERVAL_MS = 250;
const USUAL_HEIGHT = 72;
// Train has its panel instead, and the loaders have nothing to say.
const HEIGHTS = {
  Flux2TrainerBaseModel: 88,
  Flux2TrainerCache: 56,
  Flux2TrainerDataset: 120,
  Flux2TrainerDatasetFromImages: 120,
  Flux2TrainerDatasetOptions: 40,
  Flux2TrainerImport: 200,
  Flux2TrainerDemo: 56,
  Flux2TrainerPack: 230,
  Flux2TrainerDoctor: 260,
  Flux2TrainerStallMonitor: 130,
  Flux2TrainerTrain: 0,
  Flux2TrainerTextEncoder: 0,
  Flux2TrainerLoadCLIP: 0,
  Flux2TrainerLoadModel: 0,
  Flux2TrainerLoadLora: 0,
};
const GROWING = ["BaseModel", "Doctor", "StallMonitor", "PreviewSettings", "Checkpoints", "PickCheckpoint"];
const HINTS = {
  Flux2TrainerDataset: "Drop photos and their .txt captions here, or a folder of them.",
  Flux2TrainerDoctor: "Press Run to check this machine. To run only this node, select it and press its ▶.",
};
const displays = new WeakMap();
const displayedStatuses = new WeakMap();

// `display` is called with the node's { kind, text, run, file, promptId }, or undefined, whenever that changes.
export function displayStatusWith(node, display) {
  displays.set(node, display);
}

export function renderStatuses() {
  const state = getActiveWorkflowState();
  if (!state) return;
  const statuses = new Map();
  for (const [executionId, node] of iterateNodes()) {
    // The instances of a subgraph share their nodes.
    if (!displays.has(node) || statuses.get(node)) continue;
    const status = state.statuses[executionId];
    statuses.set(node, status?.type === node.comfyClass ? status : undefined);
  }
  for (const [node, status] of statuses) {
    if (status === displayedStatuses.get(node)) continue;
    displayedStatuses.set(node, status);
    displays.get(node)(status);
  }
  renderErrorBox(state);
}

// Returns a function that sets the node's text, also after the user has switched to another workflow.
export function createStatusWriter(node) {
  const state = getActiveWorkflowState();
  const executionId = getExecutionId(node);
  return (text, kind = "result") => {
    state.statuses[executionId] = { kind, type: node.comfyClass, text };
    saveWorkflowStates();
    renderStatuses();
  };
}

app.registerExtension({
  name: "flux2_trainer.status",
  setup() {
    // No hook runs after ComfyUI has changed the active workflow.
    setInterval(renderStatuses, RENDER_INTERVAL_MS);
  },
  nodeCreated(node) {
    const height = HEIGHTS[node.comfyClass] ?? USUAL_HEIGHT;
    if (!node.comfyClass?.startsWith("Flux2Trainer") || !height) return;
    const box = document.createElement("div");
    box.className = "flux2-trainer-status";
    box.textContent = HINTS[node.comfyClass] ?? "";
    box.setAttribute("role", "status");
    box.style.cssText = `min-height: ${height - 20}px; contain: size; overflow: auto; font: 12px/16px sans-serif;
      white-space: pre-wrap; overflow-wrap: anywhere; color: var(--input-text); user-select: text;`;
    const grows = GROWING.includes(node.comfyClass.replace("Flux2Trainer", ""));
    addElement(node, "status", box, { getMinHeight: () => height, getMaxHeight: () => (grows ? 1000 : height) });
    if (node.comfyClass === "Flux2TrainerDoctor") node.setSize([560, node.computeSize()[1]]);
    displayStatusWith(node, (status) => {
      box.replaceChildren(status?.text ?? HINTS[node.comfyClass] ?? "", status?.file ? reportLink(status.file) : "");
    });
  },
});
