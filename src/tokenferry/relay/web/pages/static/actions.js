// The buttons that call the admin API. Each asks first, naming what it will act on.

import { openDialog, toast } from "./dialogs.js";
import { byId, element, onClick, onSubmit, sentence } from "./dom.js";

const dialog = byId("confirm");

export function enableActions(admin) {
  /** Copied at the click, so that nothing that happens to the row afterwards can change it. */
  let action;

  onClick("[data-action]", (button) => {
    action = JSON.parse(button.dataset.action);
    dialog.classList.toggle("grave", button.classList.contains("danger"));
    openDialog(dialog, { title: action.question, detail: action.detail, verb: action.verb });
  });

  onSubmit(dialog.querySelector("form"), async () => {
    const sent = action;
    await admin.call(sent.method, sent.path, sent.body ?? undefined);
    if (sent === action) dialog.close();
    toast(sent.done);
  });

  onClick("[data-download]", async ({ dataset: { download: path, name } }) => {
    try {
      const href = URL.createObjectURL(await (await admin.call("GET", path)).blob());
      Object.assign(element("a"), { href, download: name }).click();
      URL.revokeObjectURL(href);
    } catch (problem) {
      toast(sentence(problem), "error");
    }
  });
}
