// ComfyUI rounds a float to the decimals of its widget's step, so 2.5e-6 would become 3e-6. Ours keep the typed value,
// and show as many decimals as it has.
import { app } from "../../scripts/app.js";

const SIGNIFICANT_DIGITS = 12;
const MAX_DECIMALS = 20;

function countDecimals(value) {
  const [mantissa, exponent] = Number(value).toExponential().split("e");
  return (mantissa.split(".")[1] ?? "").length - Number(exponent);
}

function disableRounding(node, widget) {
  const minDecimals = widget.options.precision;
  const updatePrecision = () => {
    widget.options.precision = Math.min(Math.max(minDecimals, countDecimals(widget.value) || 0), MAX_DECIMALS);
  };
  widget.options.round = 0;
  const callback = widget.callback;
  widget.callback = function (value, ...rest) {
    // The arrows add the step in binary, which leaves an error in the last digits.
    callback?.call(this, Number(Number(value).toPrecision(SIGNIFICANT_DIGITS)), ...rest);
    updatePrecision();
  };
  const onConfigure = node.onConfigure;
  node.onConfigure = function (...parameters) {
    onConfigure?.apply(this, parameters);
    updatePrecision();
  };
}

app.registerExtension({
  name: "flux2_trainer.float_widgets",
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Flux2Trainer")) return;
    for (const widget of node.widgets ?? []) {
      if (node.constructor.nodeData.inputs[widget.name]?.type === "FLOAT") disableRounding(node, widget);
    }
  },
});
