// One plot of a chart, drawn by uPlot.
import uPlot from "../uplot/uPlot.esm.js";
import { make } from "./dom.js";
import * as format from "./format.js";
import { MARKS } from "./views.js";

const [GUTTER, GUTTER_WITH_UNIT, X_AXIS_HEIGHT] = [36, 58, 16];
const ROUND_STEPS = Array.from({ length: 18 }, (_, n) => [1, 2, 5].map((digit) => Number(`${digit}e${n - 6}`))).flat();
const MAX_DOTS = 60;
// A few wild losses must not flatten the trend, so this share of them may leave the plot at each edge.
const OUTLIERS = 0.02;

const known = (values) => values.filter((value) => value != null);
const faded = (colour, opacity) => `color-mix(in srgb, ${colour} ${opacity * 100}%, transparent)`;

function extent({ look }, { mean, low = mean, high = mean }) {
  const [lows, highs] = [low, high].map((values) => known(values).sort((a, b) => a - b));
  const left = look === "noise" ? Math.floor(lows.length * OUTLIERS) : 0;
  return known([lows[left], highs.at(-1 - left)]);
}

export class Lane {
  element = make("div", "lane");
  #plot;
  #shown;
  #scale;

  constructor(lines, { fromZero, hasAxis, style, scale }) {
    this.#scale = scale;
    this.lines = lines;
    const [{ unit }] = lines;
    const colour = (name) => style.getPropertyValue(`--f2t-${name}`);
    const axis = {
      font: `${10 * scale}px ${style.fontFamily}`,
      stroke: faded(style.color, 0.65),
      grid: { stroke: faded(style.color, 0.09), width: scale },
      ticks: { show: false },
      gap: 4 * scale,
    };
    const edge = { width: 0, points: { show: false } };
    const series = lines.flatMap(({ colour: name, look }) => {
      const stroke = faded(colour(name), look === "noise" ? 0.4 : 1);
      const width = { noise: 1, trend: 1.75 }[look] ?? 1.25;
      const isSparse = (plot, index) => known(plot.data[index]).length <= (look === "dots" ? MAX_DOTS : 1);
      const points = { show: isSparse, size: 5 * scale, width: 0, fill: stroke };
      return [{ stroke, width: width * scale, points }, edge, edge];
    });
    const bands = lines.map((line, index) => ({
      series: [3 * index + 3, 3 * index + 2],
      fill: faded(colour(line.colour), 0.22),
    }));
    const options = {
      width: 0,
      height: 0,
      padding: [6, 20, hasAxis ? 0 : 5, 0].map((pixels) => pixels * scale),
      cursor: { show: false }, // it takes no account of the canvas's zoom
      legend: { show: false },
      scales: { x: { time: false, range: () => this.#shown.span }, y: { range: () => this.#range(fromZero) } },
      axes: [
        {
          ...axis,
          grid: { show: false },
          size: hasAxis ? X_AXIS_HEIGHT * scale : 0,
          space: 56 * scale,
          incrs: ROUND_STEPS.filter(Number.isInteger),
          values: (plot, splits) => splits.map((x) => (hasAxis ? this.#shown.tick(x) : "")),
        },
        {
          ...axis,
          size: (unit ? GUTTER_WITH_UNIT : GUTTER) * scale,
          space: (plot, index, low, high, height) => Math.min(Math.max(height / 4, 13 * scale), 26 * scale),
          incrs: ROUND_STEPS,
          values: (plot, splits) => splits.map((y) => format.brief(y) + (unit && y ? ` ${unit}` : "")),
        },
      ],
      series: [{}, ...series],
      bands,
      hooks: { drawClear: [(plot) => this.#drawMarks(plot, colour)] },
    };
    this.element.style.flexBasis = `${hasAxis ? X_AXIS_HEIGHT : 5}px`;
    this.#shown = { span: [0, 1], columns: {}, marks: [], tick: String };
    this.#plot = new uPlot(options, [[], ...series.map(() => [])], this.element);
    this.#plot.root.style.scale = 1 / scale;
  }

  // The area inside the axes.
  get area() {
    return this.#plot.over;
  }

  show(shown) {
    this.#shown = shown;
    const tables = this.lines.map(({ column }) => {
      const { x, mean, low, high } = shown.columns[column];
      return low ? [x, mean, low, high] : [x, mean, ...Array(2).fill(x.map(() => null))];
    });
    this.#plot.setData(uPlot.join(tables));
  }

  fit() {
    const [width, height] = [this.element.clientWidth, this.element.clientHeight].map((side) => side * this.#scale);
    if (width && height) this.#plot.setSize({ width, height });
  }

  destroy() {
    this.#plot.destroy();
    this.element.remove();
  }

  #range(fromZero) {
    const values = this.lines.flatMap((line) => extent(line, this.#shown.columns[line.column] ?? { mean: [] }));
    if (!values.length) return [0, 1];
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const margin = 0.06 * (high - low || high || 1);
    return fromZero ? [0, high * 1.1 || 1] : [Math.max(low - margin, 0), high + margin];
  }

  #drawMarks(plot, colour) {
    const { left, top, width, height } = plot.bbox;
    const place = (x) => Math.min(Math.max(plot.valToPos(x, "x", true), left), left + width);
    for (const { kind, start, end } of this.#shown.marks) {
      plot.ctx.save();
      plot.ctx.fillStyle = faded(colour(MARKS[kind].colour), 0.3);
      plot.ctx.fillRect(
        place(start),
        top,
        Math.max(place(end) - place(start), 2 * this.#scale * uPlot.pxRatio),
        height,
      );
      plot.ctx.restore();
    }
  }
}
