// The line that says what Run will do with the workflow as it is now.
import { callServer } from "../server.js";
import { make, setText } from "./dom.js";
import { buildUpstreamPrompt } from "./upstream_prompt.js";

// Files can change without the page knowing, so the forecast is repeated, for at most a twentieth of the time.
const MIN_INTERVAL_MS = 4000;
const INTERVAL_PER_DURATION = 20;

export class Forecast {
  #node;
  #onForecast;
  #inputKey;
  #dueTime = 0;
  #isPending = false;
  element = make("div", "forecast scrolls", { role: "status", hidden: true });

  constructor(node, onForecast) {
    this.#node = node;
    this.#onForecast = onForecast;
  }

  async poll({ run, live, now }) {
    const body = JSON.stringify(buildUpstreamPrompt(this.#node));
    const inputKey = JSON.stringify([body, run, live, now.saved]);
    if (inputKey !== this.#inputKey) {
      this.#inputKey = inputKey;
      this.#dueTime = 0;
      setText(this.element, "");
      this.element.hidden = Boolean(live);
    }
    if (live || this.#isPending || performance.now() < this.#dueTime) return;

    const startTime = performance.now();
    const query = { node: this.#node.id, run: run ?? "" };
    this.#isPending = true;
    // The summary reports a server that does not answer.
    const forecast = await callServer("run/forecast", query, { method: "PUT", body }).catch(() => ({ text: "" }));
    this.#isPending = false;
    if (inputKey !== this.#inputKey) return;
    const endTime = performance.now();
    this.#dueTime = endTime + Math.max(MIN_INTERVAL_MS, INTERVAL_PER_DURATION * (endTime - startTime));
    setText(this.element, forecast.text);
    this.#onForecast(forecast);
  }
}
