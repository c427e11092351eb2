// One prompt's previews, step by step. A click compares one with the one before.
import { compare } from "./compare.js";
import { make, setOptions } from "./dom.js";
import { getGroupKey, getGroupLabel, imageOf, labelOf, Previews, subjectOf, subjectOptions } from "./previews.js";

export class Strip {
  #subjects = make("select", "subjects", { ariaLabel: "Prompt" });
  #groups = make("select", "subjects", { ariaLabel: "Preview settings" });
  #row = make("div", "thumbnails");
  #previews = new Previews();
  #thumbnails = new WeakMap();
  // Until the user chooses, the strip follows the newest preview.
  #chosenSubject;
  #chosenGroup;
  element = make("div", "strip", { hidden: true }, make("div", "filters", {}, this.#subjects, this.#groups), this.#row);

  constructor() {
    this.#subjects.onchange = () => {
      this.#chosenSubject = this.#subjects.value;
      this.#render();
    };
    this.#groups.onchange = () => {
      this.#chosenGroup = this.#groups.value;
      this.#render();
    };
    // The row runs from right to left, so the browser itself keeps the newest preview in sight.
    this.#row.dataset.captureWheel = true;
    this.#row.onwheel = (event) => {
      if (event.ctrlKey || this.#row.scrollWidth <= this.#row.clientWidth) return;
      event.preventDefault();
      event.stopPropagation();
      this.#row.scrollLeft += event.deltaX + event.deltaY;
    };
  }

  clear(run) {
    this.#previews = new Previews(run);
    this.#chosenGroup = undefined;
    this.#row.replaceChildren();
    this.element.hidden = true;
  }

  add(previews) {
    if (!previews.length) return;
    for (const preview of previews) this.#previews.add(preview);
    this.#render();
  }

  #render() {
    const all = this.#previews.all;
    const newest = all.findLast((preview) => getGroupKey(preview) === this.#chosenGroup) ?? all.at(-1);
    const newestOfOtherKind = all.findLast(({ quick }) => quick !== newest.quick) ?? newest;
    const visibleGroups = [newest, newestOfOtherKind].map(getGroupKey);
    const previews = this.#previews.inOrder.filter((preview) => visibleGroups.includes(getGroupKey(preview)));
    const groupOptions = new Map(all.map((preview) => [getGroupKey(preview), getGroupLabel(preview)]));
    setOptions(this.#groups, [...groupOptions], getGroupKey(newest));
    this.#groups.title = getGroupLabel(newest);
    this.#groups.hidden = !this.#previews.hasAlternativeGroups;

    const options = subjectOptions(previews.flatMap(({ images }) => images));
    const hasChosenSubject = options.some(([subject]) => subject === this.#chosenSubject);
    const subject = hasChosenSubject ? this.#chosenSubject : subjectOf(newest.images[0]);
    setOptions(this.#subjects, options, subject);

    const matching = previews.filter((preview) => imageOf(preview, subject));
    this.#row.replaceChildren(...matching.map((preview) => this.#getThumbnail(preview, subject)).reverse());
    this.element.hidden = false;
  }

  #getThumbnail(preview, subject) {
    const image = imageOf(preview, subject);
    if (this.#thumbnails.has(image)) return this.#thumbnails.get(image);
    const picture = make("img", "", { loading: "lazy", draggable: false, alt: "" });
    picture.src = this.#previews.address(preview, image, { thumbnail: "" });
    const title = [`${labelOf(preview, "Step ")}: ${image.prompt}`, preview.group_label, "Click to compare."];
    const properties = {
      title: title.filter(Boolean).join("\n"),
      onclick: () => compare(this.#previews, preview, subject),
    };
    const labels = [make("span", "step", {}, labelOf({ step: preview.step }))];
    if (preview.quick) labels.push(make("span", "badge", {}, "quick"));
    this.#thumbnails.set(image, make("button", "thumbnail", properties, picture, ...labels));
    return this.#thumbnails.get(image);
  }
}
