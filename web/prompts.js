// On the nodes that show pictures, spare height goes to the pictures and not to the box of prompts.
import { app } from "../../scripts/app.js";

const HEIGHT = 96;

app.registerExtension({
  name: "flux2_trainer.prompts",
  nodeCreated(node) {
    if (!["Flux2TrainerPreviewer", "Flux2TrainerGrid"].includes(node.comfyClass)) return;
    const { options } = node.widgets.find((widget) => widget.name === "prompts");
    options.getMinHeight = options.getMaxHeight = () => HEIGHT;
  },
});
