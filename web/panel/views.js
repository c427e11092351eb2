// What each tab plots. The server sends each column's mean, and its low and high where a point stands for many.
import * as format from "./format.js";

const STEP_TIME = { column: "step_s", label: "Step time", colour: "green", format: format.seconds, unit: "s" };

export const VIEWS = {
  loss: {
    title: "Loss",
    empty: "The loss appears with the first step.",
    lanes: [
      [
        { column: "loss", label: "Loss", colour: "blue", format: format.loss, look: "noise" },
        { column: "average", label: "Average", colour: "blue", format: format.loss, look: "trend" },
        { column: "held_out", label: "Held out", colour: "orange", format: format.loss, look: "dots" },
      ],
    ],
  },
  speed: {
    title: "Speed",
    empty: "Step times appear after the first few steps.",
    fromZero: true,
    lanes: [
      [STEP_TIME],
      [{ column: "vram_gib", label: "VRAM", colour: "purple", format: format.gibibytes, unit: "GiB" }],
    ],
  },
  gpu: {
    title: "GPU",
    empty: "Power, clock and stalls appear while the run is being watched.",
    fromZero: true,
    lanes: [
      [{ column: "power_w", label: "Power", colour: "orange", format: format.watts, unit: "W" }],
      [{ column: "clock_mhz", label: "Clock", colour: "purple", format: format.megahertz, unit: "MHz" }],
      [STEP_TIME],
    ],
  },
  log: { title: "Log" },
};

export const MARKS = {
  stall: { label: "Stall", colour: "red" },
  hang: { label: "Hang", colour: "red" },
  spill: { label: "Spill", colour: "yellow" },
  thermal: { label: "Too hot", colour: "yellow" },
  contention: { label: "Another program", colour: "yellow" },
  slow: { label: "Slow", colour: "yellow" },
  burst: { label: "Burst", colour: "blue" },
  dud: { label: "Dud burst", colour: "grey" },
};
