// A run's previews in order of step, and the names that the strip and the comparison give them.
import { addressOf } from "../server.js";
import * as format from "./format.js";

// A group is the previews that were rendered with the same settings.
export const getGroupKey = ({ group, quick }) => JSON.stringify([group, quick]);
export const getGroupLabel = ({ group_label, quick }) =>
  (quick ? "Quick: " : "") + (group_label || "Settings not recorded");
export const keyOf = (preview) => `${preview.step}${getGroupKey(preview)}`;
export const subjectOf = ({ prompt, seed }) => JSON.stringify([prompt, seed]);
export const labelOf = ({ step, quick }, prefix = "") => {
  return (step ? prefix + format.whole(step) : "No LoRA") + (quick ? " · quick" : "");
};

// Options for a list of the prompts. A seed is named only where there are several.
export function subjectOptions(images) {
  const hasSeeds = new Set(images.map(({ seed }) => seed)).size > 1;
  const label = ({ prompt, seed }) => (hasSeeds ? `Seed ${seed}: ` : "") + (prompt || "(no prompt)");
  return [...new Map(images.map((image) => [subjectOf(image), label(image)]))];
}

export class Previews {
  #previewsByKey = new Map();

  constructor(run) {
    this.run = run;
  }

  add(preview) {
    this.#previewsByKey.delete(keyOf(preview));
    this.#previewsByKey.set(keyOf(preview), preview);
  }

  // In the order in which they were rendered.
  get all() {
    return [...this.#previewsByKey.values()];
  }

  get inOrder() {
    return this.all.sort((first, second) => first.step - second.step || first.quick - second.quick);
  }

  // Quick and full previews are labelled as such, so only several groups of one kind need telling apart.
  get hasAlternativeGroups() {
    return new Set(this.all.map(getGroupKey)).size > new Set(this.all.map(({ quick }) => quick)).size;
  }

  address(preview, { file }, more = {}) {
    return addressOf("run/preview", { run: this.run, file, t: preview.t, ...more });
  }
}

export const imageOf = (preview, subject) => preview.images.find((image) => subjectOf(image) === subject);
