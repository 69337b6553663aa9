// The forms that make or change a key, an invite or a wanted model.

import { openDialog, showSecret, toast } from "./dialogs.js";
import { byId, onClick, onSubmit } from "./dom.js";
import { printedBase } from "./relay.js";

/** The fields that apply, as the admin API takes them. An empty one is null. */
function valuesOf(form) {
  const inputs = [...form.querySelectorAll("[name]:enabled")];
  const valueOf = ({ type, checked, value }) =>
    type === "checkbox" ? checked : value.trim() || null;
  return Object.fromEntries(inputs.map((input) => [input.name, valueOf(input)]));
}

function fill(form, values) {
  form.reset();
  for (const input of form.querySelectorAll("[name]")) {
    if (!(input.name in values)) continue;
    if (input.type === "checkbox") input.checked = values[input.name];
    else input.value = values[input.name] ?? "";
  }
}

const without = (values, unwanted) =>
  Object.fromEntries(Object.entries(values).filter(([name, value]) => !unwanted(name, value)));
const filledIn = (form) => without(valuesOf(form), (_, value) => value === null);

function keyEditor(admin) {
  const dialog = byId("key-editor");
  const form = dialog.querySelector("form");
  let edited;
  let before;

  function showRole() {
    const role = form.elements.role.value;
    form.elements.role.disabled = Boolean(edited);
    byId("client-terms").disabled = role !== "client";
    // An existing key's trust has a button of its own, which says what trust means.
    byId("worker-terms").disabled = role !== "worker" || Boolean(edited);
  }

  form.elements.role.addEventListener("change", showRole);
  onClick("[data-edit-key]", ({ dataset }) => {
    edited = JSON.parse(dataset.editKey);
    fill(form, edited ?? {});
    showRole();
    before = valuesOf(form);
    const [title, verb] = edited ? [`Edit ${edited.name}`, "Save"] : ["New key", "Make key"];
    openDialog(dialog, { title, verb });
  });
  onSubmit(form, async () => {
    // Only what was changed, so that another admin's change to the rest is not undone.
    const changes = without(valuesOf(form), (name, value) => value === before[name]);
    const call = edited
      ? ["PATCH", `keys/${edited.id}`, changes]
      : ["POST", "keys", filledIn(form)];
    const { name, role, secret } = await (await admin.call(...call)).json();
    dialog.close();
    if (secret) showSecret(`The ${role} key of ${name}`, secret, "Copy this key now.");
    else toast(`Saved ${name}.`);
  });
}

function inviteEditor(admin) {
  const dialog = byId("invite-editor");
  const form = dialog.querySelector("form");
  onClick("[data-new-invite]", () => {
    form.reset();
    openDialog(dialog, {});
  });
  onSubmit(form, async () => {
    const { id, path } = await (await admin.call("POST", "invites", filledIn(form))).json();
    dialog.close();
    showSecret(
      `The link of invite ${id}`,
      printedBase(admin.facts()) + path,
      "Copy this link now.",
    );
  });
}

function modelEditor(admin) {
  const dialog = byId("model-editor");
  const form = dialog.querySelector("form");
  onClick("[data-edit-model]", ({ dataset }) => {
    const edited = JSON.parse(dataset.editModel);
    fill(form, edited ?? {});
    form.elements.name.readOnly = Boolean(edited);
    const [title, verb] = edited ? [`Edit ${edited.name}`, "Save"] : ["Add a model", "Add"];
    openDialog(dialog, { title, verb });
  });
  onSubmit(form, async () => {
    const { name } = await (await admin.call("POST", "models", filledIn(form))).json();
    dialog.close();
    toast(`The fleet is to hold ${name}.`);
  });
}

export function enableEditors(admin) {
  keyEditor(admin);
  inviteEditor(admin);
  modelEditor(admin);
}
