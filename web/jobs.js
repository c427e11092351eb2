// Records each job's progress, results and errors in the state of the workflow that queued it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { renderStatuses } from "./status.js";
import { getActiveWorkflowState, saveWorkflowStates, workflowStates } from "./workflow_state.js";

// A job's first events can arrive before the response that carries its prompt id.
let pendingSubmissions = Promise.resolve();

function registerJob(state, promptId, prompt) {
  const ownNodes = Object.entries(prompt).filter(([, node]) => node.class_type?.startsWith("Flux2Trainer"));
  const nodes = ownNodes.map(([id, node]) => [id, { type: node.class_type, title: node._meta?.title }]);
  state.jobs = Object.fromEntries(Object.entries(state.jobs).filter(([, job]) => !job.isFinished));
  state.jobs[promptId] = { id: promptId, nodes: Object.fromEntries(nodes), resultNodeIds: [] };
  saveWorkflowStates();
}

function setStatus(state, job, nodeId, status) {
  const node = job.nodes[nodeId];
  if (!node) return;
  state.statuses[nodeId] = { ...status, type: node.type, promptId: job.id };
}

function finishJob(state, job, unfinishedText) {
  job.isFinished = true;
  for (const [nodeId, status] of Object.entries(state.statuses)) {
    const isUnfinished = status.promptId === job.id && status.kind === "progress";
    if (isUnfinished) setStatus(state, job, nodeId, { kind: "cancelled", text: unfinishedText, run: status.run });
  }
}

const HANDLERS = {
  execution_start(state) {
    // A node whose result is cached does not run again, so nothing else would replace these.
    const statuses = Object.entries(state.statuses).filter(([, { kind }]) => !["error", "cancelled"].includes(kind));
    state.statuses = Object.fromEntries(statuses);
    delete state.error;
  },
  "flux2_trainer.status"(state, job, { node, text, run }) {
    // The Stall Monitor reports while other nodes run, after its own result.
    const kind = job.resultNodeIds.includes(node) ? "result" : "progress";
    setStatus(state, job, node, { kind, text, run });
  },
  executed(state, job, { display_node, output }) {
    if (!output?.status) return;
    job.resultNodeIds.push(display_node);
    const text = output.status.join("\n");
    setStatus(state, job, display_node, { kind: "result", text, run: output.run?.[0], file: output.report_file?.[0] });
  },
  execution_success(state, job) {
    finishJob(state, job, "");
  },
  execution_interrupted(state, job, { node_id }) {
    setStatus(state, job, node_id, { kind: "cancelled", text: "Cancelled", run: state.statuses[node_id]?.run });
    finishJob(state, job, "Cancelled");
  },
  execution_error(state, job, { node_id, exception_message }) {
    const text = exception_message.trim();
    setStatus(state, job, node_id, { kind: "error", text });
    if (job.nodes[node_id]) state.error = { title: job.nodes[node_id].title, text };
    finishJob(state, job, "Cancelled");
  },
};

function handleEvent(eventName, detail) {
  const state = workflowStates.find(({ jobs }) => detail.prompt_id in jobs);
  if (!state) return;
  HANDLERS[eventName](state, state.jobs[detail.prompt_id], detail);
  saveWorkflowStates();
  renderStatuses();
}

// ComfyUI does not resend the events that a page missed while it was reloading or disconnected.
async function replayMissedEvents(state, job) {
  const response = await api.fetchApi(`/jobs/${job.id}`);
  const { status } = await response.json();
  if (["pending", "in_progress"].includes(status)) return;
  const history = await api.fetchApi(`/history/${job.id}`);
  const record = (await history.json())[job.id];
  if (job.isFinished) return;
  if (!record) {
    finishJob(state, job, "Interrupted: ComfyUI was restarted.");
    saveWorkflowStates();
    return;
  }
  handleEvent("execution_start", { prompt_id: job.id });
  for (const [nodeId, output] of Object.entries(record.outputs)) {
    handleEvent("executed", { prompt_id: job.id, display_node: nodeId, output });
  }
  const [eventName, detail] = record.status.messages.at(-1);
  handleEvent(eventName, detail);
}

async function synchronizeJobs() {
  for (const state of workflowStates) {
    for (const job of Object.values(state.jobs)) {
      if (!job.isFinished) await replayMissedEvents(state, job);
    }
  }
}

app.registerExtension({
  name: "flux2_trainer.jobs",
  setup() {
    // ComfyUI's events do not say which tab queued a job.
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = function (number, data, ...options) {
      const state = getActiveWorkflowState();
      const request = queuePrompt.call(this, number, data, ...options);
      const registration = request.then(({ prompt_id }) => registerJob(state, prompt_id, data.output));
      pendingSubmissions = pendingSubmissions.then(() => registration).catch(() => {});
      return request;
    };
    for (const eventName of Object.keys(HANDLERS)) {
      api.addEventListener(eventName, ({ detail }) => pendingSubmissions.then(() => handleEvent(eventName, detail)));
    }
    api.addEventListener("reconnected", synchronizeJobs);
    synchronizeJobs();
  },
});
