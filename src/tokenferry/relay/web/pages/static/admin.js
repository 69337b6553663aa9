import { byId, onSubmit, sentence } from "./dom.js";
import { live } from "./live.js";
import { call, printedBase } from "./relay.js";

const REFUSAL_MS = 8000;
let facts;
let fading;

const session = live({ role: "admin", path: "admin/fragment", onFacts: (all) => (facts = all) });

async function act(method, path, body) {
  try {
    return await (await call(path, { key: session.key(), method, body })).json();
  } finally {
    session.refresh();
  }
}

function reveal(form, secret) {
  form.querySelector("pre").textContent = secret;
  form.querySelector(".made").hidden = false;
  form.querySelector("[data-copy]").focus();
  form.reset();
}

byId("content").addEventListener("click", async ({ target }) => {
  const { method, path, confirm: question } = target.dataset;
  if (!path || (question && !confirm(question))) return;
  clearTimeout(fading);
  byId("refusal").textContent = "";
  try {
    await act(method, path);
  } catch (problem) {
    byId("refusal").textContent = sentence(problem);
    fading = setTimeout(() => (byId("refusal").textContent = ""), REFUSAL_MS);
  }
});

const keyForm = byId("new-key");
keyForm.elements.role.addEventListener("change", ({ target }) => {
  byId("terms").disabled = target.value !== "client";
});
keyForm.addEventListener("reset", () => (byId("terms").disabled = false));

onSubmit(keyForm, async (fields) => {
  const models = fields.models?.split(",").map((glob) => glob.trim()).filter(Boolean);
  reveal(keyForm, (await act("POST", "admin/keys", { ...fields, models })).secret);
});

onSubmit(byId("new-invite"), async (fields) => {
  const { path } = await act("POST", "admin/invites", fields);
  reveal(byId("new-invite"), printedBase(facts) + path);
});
