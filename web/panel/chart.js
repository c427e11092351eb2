// Lanes over one axis, with a legend that reads the values under the pointer. Dragging zooms in.
import { fractionAcross, make, setText } from "./dom.js";
import * as format from "./format.js";
import { Lane } from "./lane.js";
import { MARKS } from "./views.js";

const MIN_DRAG = 0.015;
const MARK_REACH = 0.006;
const SECONDS_BELOW_LINES = 900;

// Plots are drawn at twice their size, to stay sharp when the canvas is zoomed in. Zoomed out, that would look ragged.
const SHARP_FROM_ZOOM = 0.9;

// What a plot's pixels depend on, besides its data.
export function appearanceOf(element) {
  const scale = element.getBoundingClientRect().width < SHARP_FROM_ZOOM * element.offsetWidth ? 1 : 2;
  const style = getComputedStyle(element);
  return { scale, style, key: [scale, style.color, style.getPropertyValue("--f2t-blue")].join() };
}

const hasValues = (column) => column?.mean.some((value) => value != null);

function nearest(xs, x) {
  return xs.reduce((best, value, index) => (Math.abs(value - x) < Math.abs(xs[best] - x) ? index : best), 0);
}

function legendEntry({ colour, look = "line" }, ...children) {
  const swatch = make("i", `swatch ${look}`);
  swatch.style.color = `var(--f2t-${colour})`;
  return make("span", "entry", {}, swatch, ...children);
}

export class Chart {
  #legend = make("div", "legend");
  #guide = make("div", "guide", { hidden: true });
  #plots = make("div", "plots", {}, this.#guide);
  #empty = make("div", "empty");
  #resizes = new ResizeObserver(() => this.#lanes.forEach((lane) => lane.fit()));
  #lanes = [];
  #layout;
  #shown;
  #pointer;
  #dragStart;
  element = make("div", "chart", {}, this.#legend, this.#plots, this.#empty);

  // `onZoom` gets the range that was dragged over, or nothing after a double click.
  constructor(onZoom) {
    const plots = this.#plots;
    plots.onpointermove = (event) => this.#point(this.#lanes[0] && fractionAcross(this.#lanes[0].area, event));
    plots.onpointerleave = () => this.#point(undefined);
    plots.onpointerdown = (event) => {
      if (event.button) return;
      plots.onpointermove(event);
      plots.setPointerCapture(event.pointerId);
      this.#dragStart = this.#pointer;
    };
    plots.onlostpointercapture = () => {
      const ends = [this.#dragStart, this.#pointer].sort((a, b) => a - b);
      this.#dragStart = undefined;
      this.#point(this.#pointer);
      if (ends[1] - ends[0] > MIN_DRAG) onZoom([Math.floor(this.#xAt(ends[0])), Math.ceil(this.#xAt(ends[1]))]);
    };
    plots.ondblclick = () => onZoom();
  }

  show(view, { tables = [], times, marks = [] }, zoom) {
    const columns = {};
    for (const { x, stride, ...rest } of tables) {
      for (const [name, column] of Object.entries(rest)) columns[name] = { x, stride, ...column };
    }
    // A lane whose sensor is missing is left out: unknown is not zero.
    const lanes = view.lanes.map((lines) => lines.filter((line) => hasValues(columns[line.column])));
    this.#arrange(
      view,
      lanes.filter((lines) => lines.length),
    );
    this.#empty.hidden = this.#lanes.length > 0;
    setText(this.#empty, view.empty);
    if (!this.#lanes.length) return;

    const { x: xs, stride } = tables[0];
    const span = zoom ?? [0, Math.max(1, ...tables.map(({ x }) => x.at(-1) ?? 0))];
    const timeAt = (x) => times[nearest(xs, x)];
    const clock = span[1] - span[0] < SECONDS_BELOW_LINES ? format.secondOfDay : format.minuteOfDay;
    const steps = (x) => {
      const first = (xs[xs.indexOf(x) - 1] ?? Math.max(x - stride, span[0] - 1, 0)) + 1;
      return first < x && stride > 1 ? `Steps ${format.whole(first)}–${format.whole(x)}` : `Step ${format.whole(x)}`;
    };
    this.#shown = {
      columns,
      span,
      xs: xs.length ? xs : [0],
      marks: marks.filter(({ kind }) => kind in MARKS),
      tick: times ? (x) => clock(timeAt(x)) : format.whole,
      place: times ? (x) => format.dayAndTime(timeAt(x)) : steps,
    };
    for (const lane of this.#lanes) lane.show(this.#shown);
    this.#point(this.#pointer);
  }

  // uPlot listens to the window, so a chart that is not cleared is never collected.
  clear() {
    for (const lane of this.#lanes.splice(0)) lane.destroy();
    this.#resizes.disconnect();
    this.#legend.replaceChildren();
    this.#guide.hidden = true;
    this.#layout = undefined;
  }

  #arrange(view, lanes) {
    const { scale, style, key } = appearanceOf(this.element);
    const layout = JSON.stringify([lanes, key]);
    if (layout === this.#layout) return;
    this.clear();
    this.#layout = layout;
    this.#lanes = lanes.map((lines, index) => {
      return new Lane(lines, { fromZero: view.fromZero, hasAxis: index === lanes.length - 1, style, scale });
    });
    this.#plots.prepend(...this.#lanes.map((lane) => lane.element));
    for (const lane of this.#lanes) lane.fit();
    if (lanes.length) this.#resizes.observe(this.#plots);
  }

  #xAt(fraction) {
    const [first, last] = this.#shown.span;
    return first + fraction * (last - first);
  }

  #point(fraction) {
    this.#pointer = fraction;
    if (!this.#lanes.length) return;
    const { columns, span, xs, marks, place } = this.#shown;
    const isPointing = fraction !== undefined;
    const x = isPointing ? xs[nearest(xs, this.#xAt(fraction))] : undefined;
    const entries = this.#lanes.flatMap(({ lines }) =>
      lines.map((line) => {
        const column = columns[line.column];
        if (!isPointing) return legendEntry(line, line.label);
        const value = make("b", "", {}, line.format(column.mean[nearest(column.x, x)]));
        return line.unit ? legendEntry(line, value) : legendEntry(line, line.label, value);
      }),
    );
    const reach = MARK_REACH * (span[1] - span[0]);
    const isHere = ({ start, end }) => start - reach <= this.#xAt(fraction) && this.#xAt(fraction) <= end + reach;
    const named = isPointing ? marks.filter(isHere) : marks;
    for (const kind of new Set(named.map((mark) => mark.kind))) {
      entries.push(legendEntry({ ...MARKS[kind], look: "block" }, MARKS[kind].label));
    }
    this.#legend.replaceChildren(...entries, make("span", "place", {}, isPointing ? place(x) : ""));
    this.#plots.title = isPointing ? named.map((mark) => mark.message).join("\n") : "";

    this.#guide.hidden = !isPointing;
    if (!isPointing) return;
    const ends = this.#dragStart === undefined ? [(x - span[0]) / (span[1] - span[0])] : [this.#dragStart, fraction];
    const [outer, inner] = [this.#plots, this.#lanes[0].area].map((element) => element.getBoundingClientRect());
    const percent = (end) => (100 * (inner.left - outer.left + end * inner.width)) / outer.width;
    this.#guide.style.left = `${percent(Math.min(...ends))}%`;
    this.#guide.style.right = `${100 - percent(Math.max(...ends))}%`;
  }
}
