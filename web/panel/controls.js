// The buttons. Each puts a file into the run's folder, and looks busy until the trainer has done it.
import { make, setText } from "./dom.js";

const ACTIONS = {
  save: { label: "Save now", busy: "Saving…", help: "Saves a LoRA after this step, and goes on." },
  preview: { label: "Preview now", busy: "Previewing…", help: "Saves after this step, renders, and goes on." },
  burst: { label: "Burst now", busy: "Bursting…", help: "Runs the burst of work that cures a stalled GPU." },
  stop: { label: "Stop", busy: "Stopping…", help: "Saves after this step, and stops." },
};

export class Controls {
  #buttons = {};
  element = make("div", "controls");

  constructor(onPress) {
    for (const action of Object.keys(ACTIONS)) {
      this.#buttons[action] = make("button", `button ${action}`, { onclick: () => onPress(action) });
      this.element.append(this.#buttons[action]);
    }
  }

  show({ live, watched, previewing, pending = [], now = {} }) {
    // The trainer takes the file when it begins.
    const begun = {
      save: now.phase === "save" && now.step > 0,
      preview: now.phase === "render",
      burst: watched && now.bursting,
    };
    const obstacles = {
      preview: !previewing && "This run was started with nothing wired into previews.",
      burst: !watched && "No stall monitor is watching this run.",
    };
    for (const [action, { label, busy, help }] of Object.entries(ACTIONS)) {
      const obstacle = live ? obstacles[action] : "This run is not being trained.";
      const isBusy = Boolean(live && begun[action]) || pending.includes(action);
      setText(this.#buttons[action], isBusy ? busy : label, obstacle || help);
      this.#buttons[action].disabled = Boolean(obstacle) || isBusy;
    }
  }
}
