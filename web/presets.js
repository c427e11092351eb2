// A preset fills the widgets of Training Options, which then are the only source of the values.
import { app } from "../../scripts/app.js";

const NO_PRESET = "none";

// A widget that differs from the previous preset was set by the user, and keeps its value. The server applies the same
// rule to an API prompt, so a workflow that was saved with unfilled widgets still describes the same run.
function applyPreset(node, presetWidget) {
  const inputs = node.constructor.nodeData.inputs;
  const previousValues = inputs.preset.presets[node.properties.applied_preset ?? NO_PRESET];
  const values = inputs.preset.presets[presetWidget.value];
  if (!values || values === previousValues) return;
  for (const widget of node.widgets) {
    if (!(widget.name in { ...previousValues, ...values })) continue;
    const defaultValue = inputs[widget.name].default;
    if (widget.value !== (previousValues?.[widget.name] ?? defaultValue)) continue;
    widget.value = values[widget.name] ?? defaultValue;
    widget.callback?.(widget.value);
  }
  node.properties.applied_preset = presetWidget.value;
  node.setDirtyCanvas(true);
}

const findPresetWidget = (node) =>
  node.comfyClass === "Flux2TrainerOptions" && node.widgets.find(({ name }) => name === "preset");

app.registerExtension({
  name: "flux2_trainer.presets",
  nodeCreated(node) {
    const widget = findPresetWidget(node);
    if (!widget) return;
    // Deferred, because loading an API prompt sets `preset` before the other widgets.
    widget.callback = () => queueMicrotask(() => applyPreset(node, widget));
    widget.serializeValue = () => (widget.value === node.properties.applied_preset ? NO_PRESET : widget.value);
  },
  loadedGraphNode(node) {
    const widget = findPresetWidget(node);
    if (widget) applyPreset(node, widget);
  },
});
