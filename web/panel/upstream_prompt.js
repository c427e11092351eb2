// The part of the API prompt that leads to one node. app.graphToPrompt cannot be polled: it runs the serializers of
// all nodes, and some packs upload files in theirs.
const [MODE_MUTED, MODE_BYPASSED] = [2, 4];
// Stands for a source across a subgraph boundary, or a page-only node that cannot be followed.
const UNRESOLVED_ID = "unresolved";

// Returns { node, slot }, { value } for a constant, {} for an unresolved source, or undefined for no source.
function resolveSource(node, inputIndex, visited = new Set()) {
  const link = node.getInputLink(inputIndex);
  if (!link || visited.has(link)) return undefined;
  visited.add(link);
  const source = node.graph.getNodeById(link.origin_id);
  if (source?.mode === MODE_MUTED) return undefined;
  if (source?.mode === MODE_BYPASSED) {
    const index = source.inputs.findIndex(({ type }) => type === node.inputs[inputIndex].type);
    return index < 0 ? undefined : resolveSource(source, index, visited);
  }
  if (source?.type === "Reroute") return resolveSource(source, 0, visited);
  if (source?.type === "PrimitiveNode") return { value: source.widgets[0].value };
  return source?.comfyClass && !source.isVirtualNode ? { node: source, slot: link.origin_slot } : {};
}

export function buildUpstreamPrompt(node, prompt = {}) {
  if (node.id in prompt) return prompt;
  const inputs = {};
  prompt[node.id] = { class_type: node.comfyClass, inputs, _meta: { title: node.title } };
  for (const widget of node.widgets ?? []) {
    if (widget.options?.serialize === false) continue;
    const hasOwnSerializer = node.comfyClass === "Flux2TrainerOptions" && widget.name === "preset";
    inputs[widget.name] = hasOwnSerializer ? widget.serializeValue() : widget.value;
  }
  for (const [index, { name }] of node.inputs.entries()) {
    const source = resolveSource(node, index);
    if (!source) continue;
    if (source.node) {
      inputs[name] = [String(source.node.id), source.slot];
      buildUpstreamPrompt(source.node, prompt);
    } else {
      inputs[name] = source.value ?? [UNRESOLVED_ID, 0];
    }
  }
  return prompt;
}
