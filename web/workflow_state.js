// What our nodes display, for each open workflow. ComfyUI rebuilds all nodes on a tab switch, an undo and a reload, so
// the state is kept outside them, in sessionStorage.
import { app } from "../../scripts/app.js";

const STORAGE_KEY = "flux2_trainer.workflow_states.v1";
const MAX_WORKFLOW_COUNT = 32;

// Each is { path, id, statuses, jobs, error }. `statuses` is keyed by execution id, and `jobs` by prompt id.
export const workflowStates = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
const stateByWorkflow = new WeakMap();

for (const status of workflowStates.flatMap(({ statuses }) => Object.values(statuses))) {
  if (status.kind === "upload") Object.assign(status, { kind: "result", text: `A reload interrupted: ${status.text}` });
}

export function saveWorkflowStates() {
  workflowStates.splice(0, workflowStates.length - MAX_WORKFLOW_COUNT);
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(workflowStates));
}

// Two tabs opened from one file share an id, and a closed tab's path is reused, so a state is matched by both.
export function getActiveWorkflowState() {
  const workflow = app.extensionManager.workflow.activeWorkflow;
  if (!workflow) return undefined;
  const path = workflow.path;
  const id = workflow.activeState?.id;
  let state = stateByWorkflow.get(workflow) ?? workflowStates.find((other) => other.path === path && other.id === id);
  state ??= { statuses: {}, jobs: {} };
  stateByWorkflow.set(workflow, state);
  if (!workflowStates.includes(state)) workflowStates.push(state);
  if (state.path !== path || state.id !== id) {
    Object.assign(state, { path, id });
    saveWorkflowStates();
  }
  return state;
}

// Yields [execution id, node]. A node inside subgraphs has an id such as "12:3".
export function* iterateNodes(graph = app.rootGraph, prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* iterateNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

export function getExecutionId(node) {
  return [...iterateNodes()].find(([, other]) => other === node)?.[0];
}
