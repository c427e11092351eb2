// Strings only ever become text nodes or properties, so a prompt or a name cannot become markup.
export function make(tag, className, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (className) element.className = className.replace(/\S+/g, "f2t-$&");
  element.append(...children);
  return element;
}

// Writing the same text again would drop the user's selection of it.
export function setText(element, text, title = "") {
  if (element.textContent !== text) element.textContent = text;
  element.title = title;
}

// Replacing the options would close an open list, so that happens only when they change.
export function setOptions(select, options, chosen) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  }
  if (select.value !== chosen) select.value = chosen;
}

// How far across the element the pointer is, from 0 to 1, at any zoom of the canvas.
export function fractionAcross(element, event) {
  const { left, width } = element.getBoundingClientRect();
  return Math.min(Math.max((event.clientX - left) / width, 0), 1);
}
