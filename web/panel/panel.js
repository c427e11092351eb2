// The panel of one Train node.
import { callServer } from "../server.js";
import { appearanceOf, Chart } from "./chart.js";
import { Controls } from "./controls.js";
import { make, setText } from "./dom.js";
import { Feed, NO_RUN } from "./feed.js";
import { Forecast } from "./forecast.js";
import * as format from "./format.js";
import { Strip } from "./strip.js";
import { Summary, warning } from "./summary.js";
import { VIEWS } from "./views.js";

const REFUSAL_MS = 6000;

// What stands under the chart.
function notes(state, view, introduction) {
  const { run, now } = state;
  if (!run) return [];
  const { verdict, note, plan, probe, setup } = now;
  const dated = (t, message) => `${format.dayAndTime(t)}: ${message}`;
  const storedReason = state.reasons[run] && `${run} ${state.reasons[run]}.`;
  const reason = (introduction !== `Starting ${run}` && introduction) || storedReason;
  const noteLine = note && dated(note.t, note.message);
  if (view !== "gpu") return [reason, ...state.problems, noteLine, plan, ...setup, probe];
  if (!verdict) return ["No slowdown has been reported."];
  if (verdict.message === warning(state)) return [];
  return [dated(verdict.start, verdict.message), verdict.ending];
}

export class Panel {
  #node;
  #feed;
  #forecast;
  #state = NO_RUN;
  #view;
  #zoom;
  #plotted = {};
  #appearance;
  #said = {};
  #problem;
  #refusal;

  #summary = new Summary((run) => this.#ask(() => this.#feed.follow(run)));
  #chart = new Chart((zoom) => this.#look(this.#view, zoom));
  #strip = new Strip();
  #controls = new Controls((action) => this.#press(action));
  #log = make("div", "log scrolls", { tabIndex: 0 });
  #notes = make("div", "notes scrolls", { tabIndex: 0 });
  #zoomOut = make("button", "tab zoom-out", { onclick: () => this.#look(this.#view) }, "Show all");
  #tabs = Object.entries(VIEWS).map(([name, { title }]) => {
    return make("button", "tab", { name, role: "tab", onclick: () => this.#look(name) }, title);
  });
  element = make(
    "div",
    "panel",
    {},
    this.#summary.element,
    make("div", "tabs", { role: "tablist" }, ...this.#tabs, this.#zoomOut),
    this.#chart.element,
    this.#log,
    this.#notes,
    this.#strip.element,
    this.#controls.element,
  );

  constructor(node) {
    this.#node = node;
    this.#feed = new Feed(node, (answer) => this.#take(answer));
    this.#forecast = new Forecast(node, ({ run }) => this.#feed.suggest(run));
    this.#controls.element.before(this.#forecast.element);
    this.#log.dataset.captureWheel = this.#notes.dataset.captureWheel = true;
    this.#select("loss");
    this.#show();
  }

  // Called several times a second while the panel is in sight.
  tick() {
    const { key } = appearanceOf(this.element);
    if (key !== this.#appearance) {
      this.#appearance = key;
      this.#plot();
    }
    this.#feed.poll();
    this.#forecast.poll(this.#state);
  }

  // Called when it goes out of sight, perhaps for good. It then holds no timer, listener or request.
  rest() {
    this.#feed.refresh();
    this.#chart.clear();
    this.#appearance = undefined;
  }

  // The last line of the node's text has progress that is not logged.
  setNodeStatus({ kind, text = "", run, promptId } = {}) {
    const previous = this.#said;
    const lines = text.split("\n");
    const progress = lines.at(-1).match(/.*: \d+ of \d+$/)?.[0];
    this.#said = { run, promptId, introduction: lines[0], progress, error: kind === "error" && text };
    // Once for each job, so that a run chosen in the list stays.
    if (run && (run !== previous.run || promptId !== previous.promptId)) this.#feed.follow(run);
    if (run && run === this.#state.run && !this.#state.live) this.#feed.hurry();
    this.#show();
  }

  #ask(change) {
    change();
    this.#feed.poll();
  }

  #select(view, zoom) {
    [this.#view, this.#zoom] = [view, zoom];
    this.#feed.look(view, zoom);
    this.#zoomOut.hidden = !zoom;
    for (const tab of this.#tabs) tab.ariaSelected = tab.name === view;
  }

  #look(view, zoom) {
    this.#ask(() => this.#select(view, zoom));
  }

  async #press(action) {
    try {
      await callServer("run/request", { run: this.#state.run, action }, { method: "PUT" });
    } catch (error) {
      this.#refusal = { message: error.message, until: performance.now() + REFUSAL_MS };
    }
    this.#ask(() => this.#feed.refresh());
  }

  #take(answer) {
    const isUnreachable = answer.error && answer.error.constructor !== Error;
    this.#problem = isUnreachable ? "ComfyUI does not answer. This is how the run last stood." : answer.error?.message;
    if (answer.error) return this.#show();
    const isAnotherRun = answer.run !== this.#state.run;
    this.#state = answer;
    if (answer.fresh) this.#strip.clear(answer.run);
    this.#strip.add(answer.previews);
    if (answer.view) {
      this.#plotted = { name: this.#view, zoom: this.#zoom, view: answer.view };
      this.#plot();
    }
    this.#show();
    if (isAnotherRun && this.#zoom) this.#look(this.#view);
  }

  #plot() {
    const { name = "loss", view = {}, zoom } = this.#plotted;
    this.#chart.element.hidden = this.#notes.hidden = name === "log";
    this.#log.hidden = name !== "log";
    if (name !== "log") return this.#chart.show(VIEWS[name], view, zoom);
    const lines = (view.messages ?? []).map(({ t, kind, message }) => {
      const line = make("p", "", {}, make("time", "", {}, format.dayAndTime(t)), make("span", "", {}, message));
      line.dataset.kind = kind;
      return line;
    });
    this.#log.replaceChildren(...lines.reverse());
  }

  #show() {
    const state = this.#state;
    const said = state.live && this.#said.run === state.run ? this.#said : {};
    const refusal = performance.now() < this.#refusal?.until && this.#refusal.message;
    this.#summary.show(state, { progress: said.progress, problem: this.#problem || refusal, error: this.#said.error });
    setText(this.#notes, notes(state, this.#view, said.introduction).filter(Boolean).join("\n"));
    this.#controls.show(this.#problem ? {} : state);
  }
}
