// Two checkpoints' previews, one over the other, with a slider between them.
import { fractionAcross, make, setOptions, setText } from "./dom.js";
import { getGroupKey, getGroupLabel, imageOf, keyOf, labelOf, subjectOptions } from "./previews.js";

// The one before, or else the last. Previews of different groups differ in more than the step, so its own group goes first.
function firstPair(all, clicked, subject) {
  const others = all.filter((preview) => preview.step !== clicked.step && imageOf(preview, subject));
  const alike = others.filter((preview) => getGroupKey(preview) === getGroupKey(clicked));
  const choices = alike.length ? alike : others;
  const earlier = choices.findLast((preview) => preview.step < clicked.step);
  return earlier ? [earlier, clicked] : [clicked, choices.at(-1) ?? clicked];
}

export function compare(previews, clicked, firstSubject) {
  const all = previews.inOrder;
  const hasGroups = previews.hasAlternativeGroups;
  const getLabel = (preview) => labelOf(preview, "Step ") + (hasGroups ? ` (${getGroupLabel(preview)})` : "");
  const subjects = make("select", "subjects", { ariaLabel: "Prompt", onchange: () => show() });
  const sides = firstPair(all, clicked, firstSubject).map((preview, index) => {
    const name = "AB"[index];
    const steps = make("select", "", { ariaLabel: name, onchange: () => show() });
    setOptions(
      steps,
      all.map((each) => [keyOf(each), getLabel(each)]),
      keyOf(preview),
    );
    const [picture, tag] = [make("img", "", { draggable: false, alt: name }), make("span", "tag")];
    return { name, steps, picture, tag, layer: make("div", `side side-${index}`, {}, picture, tag) };
  });
  setOptions(subjects, subjectOptions(all.flatMap(({ images }) => images)), firstSubject);

  const slider = make("input", "slider", { type: "range", value: 50, autofocus: true, ariaLabel: "Divider" });
  const stage = make("div", "stage", {}, ...sides.map(({ layer }) => layer), slider, make("div", "divider"));
  const divide = (percent) => stage.style.setProperty("--f2t-divide", `${(slider.value = percent)}%`);
  slider.oninput = () => divide(slider.value);
  stage.onpointerdown = (event) => {
    stage.setPointerCapture(event.pointerId);
    stage.onpointermove(event);
  };
  stage.onpointermove = (event) =>
    stage.hasPointerCapture(event.pointerId) && divide(100 * fractionAcross(stage, event));
  stage.onclick = () => slider.focus({ preventScroll: true });

  function show() {
    for (const { name, steps, picture, tag } of sides) {
      const preview = all[steps.selectedIndex];
      const image = imageOf(preview, subjects.value);
      const label = (remark) => setText(tag, `${name}: ${getLabel(preview)}${remark}`);
      label(image ? "" : " has no picture of this prompt");
      picture.hidden = !image;
      picture.onerror = () => label(": the file is gone");
      picture.onload = () => {
        stage.style.setProperty("--f2t-width", picture.naturalWidth);
        stage.style.setProperty("--f2t-height", picture.naturalHeight);
      };
      if (image) picture.src = previews.address(preview, image);
    }
  }

  const actualSize = make("button", "button", { ariaPressed: false }, "Actual size");
  actualSize.onclick = () => (actualSize.ariaPressed = stage.classList.toggle("f2t-actual"));
  const close = make("button", "button", { onclick: () => dialog.close() }, "Close");
  const pickers = sides.map(({ name, steps }) => make("label", "", {}, name, steps));
  const bar = make("div", "bar", {}, ...pickers, subjects, actualSize, close);
  const dialog = make("dialog", "compare", { ariaLabel: previews.run }, bar, make("div", "frame", {}, stage));
  dialog.onclose = () => dialog.remove();
  dialog.onkeydown = (event) => event.stopPropagation(); // or Delete would reach the selected node
  show();
  document.body.append(dialog);
  dialog.showModal();
}
