// ComfyUI folds advanced widgets away only on Vue nodes. This does it on the canvas, where a node's menu then has
// "Show Advanced".
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "flux2_trainer.advanced",
  nodeCreated(node) {
    const advanced = node.widgets?.filter((widget) => widget.options?.advanced) ?? [];
    if (!node.comfyClass?.startsWith("Flux2Trainer") || !advanced.length) return;
    for (const widget of advanced) {
      // One with a wire into it stays in sight.
      Object.defineProperty(widget, "advanced", { get: () => node.getSlotFromWidget(widget)?.link == null, set() {} });
    }
    node.getLayoutWidgets = () => node.widgets.filter((w) => !w.hidden && (!w.advanced || node.showAdvanced));
    node.setSize([node.size[0], node.computeSize()[1]]);
  },
});
