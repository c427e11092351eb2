// The value that an input will have when the workflow runs, as far as the page can tell.
const PRIMITIVE_TYPES = ["PrimitiveString", "PrimitiveStringMultiline", "PrimitiveNode"];

export const findLinkedSlot = (node, inputName) =>
  node.inputs.findIndex(({ name, link }) => name === inputName && link != null);

// Returns null if another node computes the value.
export function resolveInputValue(node, inputName) {
  const slot = findLinkedSlot(node, inputName);
  if (slot < 0) return node.widgets.find(({ name }) => name === inputName).value;
  const source = node.getInputNode(slot);
  const isConstant = PRIMITIVE_TYPES.includes(source?.type) && findLinkedSlot(source, "value") < 0;
  return isConstant ? source.widgets[0].value : null;
}
