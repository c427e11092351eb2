// Which run a Train node shows, and asking the server what is new in it.
import { app } from "../../../scripts/app.js";
import { callServer } from "../server.js";
import { findLinkedSlot, resolveInputValue } from "../widget_values.js";
import { buildUpstreamPrompt } from "./upstream_prompt.js";

const [LIVE_PAUSE_MS, IDLE_PAUSE_MS] = [900, 2900];
const PATIENCE_MS = 30_000;
export const NO_RUN = { run: null, now: {}, fresh: true, previews: [], view: {} };

// A Train node that carries on another's run has that one's name. Null if only the server can tell.
function runName(node, passed = new Set()) {
  if (!node || passed.has(node)) return null;
  const slot = findLinkedSlot(node, "run");
  if (slot >= 0) return runName(node.getInputNode(slot), passed.add(node));
  if (node.comfyClass !== "Flux2TrainerTrain") return null;
  const upstreamNodes = Object.values(buildUpstreamPrompt(node));
  const mayBeImported = upstreamNodes.some(({ class_type }) => class_type === "Flux2TrainerImport");
  return mayBeImported ? null : resolveInputValue(node, "name");
}

export class Feed {
  #node;
  #onAnswer;
  #name;
  #run = "";
  #latest;
  #suggestedRun;
  #cursor = "";
  #view = {};
  #due = 0;
  #request;

  constructor(node, onAnswer) {
    this.#node = node;
    this.#onAnswer = onAnswer;
  }

  // Where only the server can tell the name, the browser remembers which run it led to.
  get #memoryKey() {
    const { graph, id } = this.#node;
    const subgraph = graph === app.rootGraph ? "" : graph?.id;
    return `flux2_trainer.run:${app.extensionManager.workflow.activeWorkflow?.path}:${subgraph}:${id}`;
  }

  follow(run) {
    if (runName(this.#node) === null) localStorage.setItem(this.#memoryKey, run);
    if (run === this.#run) return;
    this.#run = run;
    this.refresh();
  }

  // `run` is the one that Run would continue. It is shown if the page cannot tell the name.
  suggest(run) {
    if (!run || run === this.#suggestedRun) return;
    this.#suggestedRun = run;
    if (runName(this.#node) === null) this.follow(run);
  }

  look(view, zoom) {
    this.#view = zoom ? { view, since: zoom[0], until: zoom[1] } : { view };
    this.refresh();
  }

  // An answer that is under way is to an older question.
  refresh() {
    this.#request?.abort();
    this.#request = undefined;
    this.hurry();
  }

  hurry() {
    this.#due = 0;
  }

  async poll() {
    const name = runName(this.#node);
    if (name !== this.#name) {
      const isRenamed = this.#name !== undefined;
      this.#name = name;
      this.#latest = undefined;
      if (isRenamed) this.#run = "";
      if (name === null) this.#run = localStorage.getItem(this.#memoryKey) ?? "";
      this.refresh();
    }
    if (this.#request || performance.now() < this.#due) return;

    const request = (this.#request = new AbortController());
    const query = { ...(name === null ? {} : { name }), run: this.#run, cursor: this.#cursor, ...this.#view };
    const signal = AbortSignal.any([request.signal, AbortSignal.timeout(PATIENCE_MS)]);
    const started = performance.now();
    const answer = await callServer("run", query, { signal }).catch((error) => ({ error }));
    if (request !== this.#request) return;
    this.#request = undefined;
    this.#due = started + (answer.live ? LIVE_PAUSE_MS : IDLE_PAUSE_MS);
    if (answer.error) return this.#onAnswer(answer);

    const [before, latest] = [this.#latest, answer.runs?.[0]];
    [this.#latest, this.#run, this.#cursor] = [latest, answer.run ?? "", answer.cursor ?? ""];
    this.#onAnswer(answer.run ? answer : NO_RUN);
    // Another run of this name has begun, in another tab or from the command line.
    if (before && latest && latest !== before && !answer.live) this.follow(latest);
  }
}
