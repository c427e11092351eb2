// The head of the panel: what the run is doing, how far it is, its figures, and anything that needs attention.
import { make, setOptions, setText } from "./dom.js";
import * as format from "./format.js";

const secondsLeft = ({ now: { step, steps, step_s }, live }) =>
  live && step_s && step < steps ? step_s * (steps - step) : null;

const FIGURES = [
  ["Loss", "The moving average, over up to 100 steps.", ({ now }) => format.loss(now.average)],
  [
    "Held out",
    "The loss on pictures that are not trained on, at the last save.",
    ({ now }) => format.loss(now.held_out),
  ],
  ["Step time", "The median of the last 50 steps.", ({ now }) => format.seconds(now.step_s)],
  ["VRAM", "What the worker held at the last step.", ({ now }) => format.gibibytes(now.vram_gib)],
  ["Time left", "Steps only, without saves and previews.", (state) => format.duration(secondsLeft(state))],
];

// The colour of the light, and the words beside it.
function condition({ run, live, now }, progress) {
  if (!run) return ["idle", "Not trained yet"];
  if (live) return ["live", (now.phase !== "train" && progress) || now.doing || "Working"];
  const [step, steps, saved] = [now.step, now.steps, now.saved].map(format.whole);
  if (now.error) return ["failed", `Failed at step ${step}`];
  if (now.step > now.saved) return ["warning", `Interrupted at step ${step}, saved at ${saved}`];
  if (now.step >= now.steps) return ["done", `Finished at step ${step}`];
  return ["idle", now.step ? `Stopped at step ${step} of ${steps}` : "Stopped before the first step"];
}

// The verdict that holds now. That of the CPU holds for the whole run, so it gets one sentence, and the GPU tab the rest.
export function warning({ live, now: { verdict } }) {
  if (!live || verdict?.end !== null) return "";
  return verdict.kind === "cpu" ? verdict.message.replace(/\. .*/s, ".") : verdict.message;
}

export class Summary {
  #doing = make("span", "doing", { role: "status" });
  #count = make("span", "count");
  #runs = make("select", "runs", { ariaLabel: "Run" });
  #bar = make("progress", "progress", { max: 1, value: 0 });
  #figures = FIGURES.map(() => make("dd"));
  #alert = make("div", "alert scrolls", { role: "alert", tabIndex: 0, hidden: true });
  element = make(
    "div",
    "summary",
    {},
    make("div", "headline", {}, make("i", "light"), this.#doing, this.#count, this.#runs),
    this.#bar,
    make(
      "dl",
      "figures",
      {},
      ...FIGURES.map(([label, title], index) =>
        make("div", "", { title }, make("dt", "", {}, label), this.#figures[index]),
      ),
    ),
    this.#alert,
  );

  constructor(onChooseRun) {
    this.#runs.onchange = () => onChooseRun(this.#runs.value);
    this.#doing.classList.add("flux2-trainer-status");
    this.#alert.dataset.captureWheel = true;
  }

  // `progress` is the node's own line about work that is not logged. `problem` is one with the server, and
  // `error` is what the node raised.
  show(state, { progress, problem, error }) {
    const { run, runs = [], reasons = {}, now, live } = state;
    const [light, doing] = condition(state, progress);
    this.element.dataset.condition = problem ? "idle" : light;
    setText(this.#doing, doing, doing);
    setText(this.#count, live && now.steps ? `${format.whole(now.step)} / ${format.whole(now.steps)}` : "", "Steps");
    this.#bar.value = now.steps ? now.step / now.steps : 0;
    setOptions(
      this.#runs,
      runs.toSorted().map((name) => [name, reasons[name] ? `${name} · ${reasons[name]}` : name]),
      run,
    );
    this.#runs.hidden = !run;
    this.#runs.disabled = runs.length < 2;
    this.#runs.title = `output/loras/flux2-trainer/${run}\n${reasons[run] ?? ""}`.trim();
    FIGURES.forEach(([, , read], index) => (this.#figures[index].textContent = read(state)));

    const alert = problem || error || now.error || warning(state);
    setText(this.#alert, alert);
    this.#alert.hidden = !alert;
    this.#alert.classList.toggle("f2t-failed", alert === error || alert === now.error);
  }
}
