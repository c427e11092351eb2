// Photos, captions and whole folders, dropped on the Dataset node or chosen with its button, go to its folder.
import { app } from "../../scripts/app.js";
import { callServer } from "./server.js";
import { createStatusWriter } from "./status.js";
import { resolveInputValue } from "./widget_values.js";

const MAX_LISTED_FILES = 8;

// Each file with its path below the dropped entry.
async function filesOf(entry, prefix = "") {
  if (entry.isFile) return [{ name: prefix + entry.name, file: await new Promise((ok, no) => entry.file(ok, no)) }];
  const reader = entry.createReader();
  const found = [];
  for (let page; (page = await new Promise((ok, no) => reader.readEntries(ok, no))).length;) {
    for (const child of page) found.push(...(await filesOf(child, `${prefix}${entry.name}/`)));
  }
  return found;
}

function confirmReplacement(folder, paths) {
  return app.extensionManager.dialog.confirm({
    title: "Replace files?",
    message: `${folder} already has ${paths.length} of these files. Replace them?`,
    itemList: paths.slice(0, MAX_LISTED_FILES),
    type: "overwrite",
  });
}

function formatResults(folder, uploads) {
  const stored = uploads.filter(({ error }) => !error);
  const failed = uploads.filter(({ error }) => error);
  return [
    `Uploaded ${stored.length} of ${uploads.length} to ${folder}.`,
    ...failed.map(({ name, error }) => `Not uploaded: ${name}: ${error}`),
    ...stored.map(({ path, exists }) => `${exists ? "Replaced" : "Added"} ${path}`),
  ].join("\n");
}

async function upload(node, pendingFiles) {
  const setStatus = createStatusWriter(node);
  const folder = resolveInputValue(node, "folder");
  if (folder === null) {
    setStatus("Nothing was uploaded: another node computes folder. Disconnect it, or connect a String node.");
    return;
  }
  try {
    const files = await pendingFiles;
    const body = JSON.stringify(files.map(({ name }) => name));
    const { targets } = await callServer("dataset/targets", { folder }, { method: "PUT", body });
    const uploads = files.map((file, index) => ({ ...file, ...targets[index] }));
    const accepted = uploads.filter(({ error }) => !error);
    const existingPaths = accepted.filter(({ exists }) => exists).map(({ path }) => path);
    // All or nothing: a new caption beside an old image of the same name would be wrong.
    if (existingPaths.length && !(await confirmReplacement(folder, existingPaths))) {
      setStatus("Nothing was uploaded.");
      return;
    }
    for (const [index, item] of accepted.entries()) {
      setStatus(`Uploading ${index + 1} of ${accepted.length}`, "upload");
      const query = { folder, name: item.path, replace: item.exists };
      await callServer("dataset", query, { method: "PUT", body: item.file }).catch((error) => {
        item.error = error.message;
      });
    }
    setStatus(formatResults(folder, uploads));
  } catch (error) {
    setStatus(`Upload failed. ${error.message}`);
  }
}

const named = (file) => ({ name: file.name, file });

app.registerExtension({
  name: "flux2_trainer.upload",
  nodeCreated(node) {
    if (node.comfyClass !== "Flux2TrainerDataset") return;
    const choose = () => {
      const input = Object.assign(document.createElement("input"), { type: "file", multiple: true });
      input.onchange = () => upload(node, [...input.files].map(named));
      input.click();
    };
    const button = node.addWidget("button", "add photos and captions", "", choose, { serialize: false });
    button.serialize = false;
    button.tooltip = "Copies files into the folder. Dropping files or a folder on the node does the same.";

    node.onDragOver = (event) => [...(event.dataTransfer?.items ?? [])].some((item) => item.kind === "file");
    node.onDragDrop = (event) => {
      // The browser empties the drop once this handler returns, so its entries are taken now.
      const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
      const each = items.map((item) => {
        const entry = item.webkitGetAsEntry();
        return entry?.isDirectory ? filesOf(entry) : [named(item.getAsFile())];
      });
      if (each.length)
        upload(
          node,
          Promise.all(each).then((lists) => lists.flat()),
        );
      return each.length > 0;
    };
  },
});
