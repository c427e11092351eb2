// Our errors say what to do, but ComfyUI shows only that a node failed, and keeps the message in a stack trace.
// A toast would lie on top of ComfyUI's own notice, so the message gets a box at the foot of the window.
import { make } from "./panel/dom.js";
import { saveWorkflowStates } from "./workflow_state.js";

let box;
let displayedError;

export function renderErrorBox(state) {
  if (state.error === displayedError) return;
  displayedError = state.error;
  box?.remove();
  if (!state.error) return;
  const dismiss = () => {
    delete state.error;
    saveWorkflowStates();
    renderErrorBox(state);
  };
  const close = make("button", "", { ariaLabel: "Close", onclick: dismiss }, "✕");
  const title = make("strong", "", {}, state.error.title ?? "FLUX.2 Trainer");
  box = make("div", "error", { role: "alert" }, title, close, make("p", "", {}, state.error.text));
  document.body.append(box);
}
