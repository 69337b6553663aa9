import { byId, onSubmit, sentence } from "./dom.js";
import { call, fetchFragment, keyStore } from "./relay.js";
import { showSnippets } from "./snippets.js";

const form = byId("redeem");
const invite = location.pathname.split("/").findLast(Boolean);

onSubmit(form, async (body) => {
  const made = await (await call(`join/${invite}`, { method: "POST", body })).json();
  const { owner, worker_key: workerKey, client_key: clientKey } = made;
  // The keys go up first: the invite is spent, whatever fails from here on.
  byId("owner").textContent = owner;
  byId("worker-key").textContent = workerKey;
  byId("client-key").textContent = clientKey;
  form.hidden = true;
  byId("welcome").hidden = false;
  byId("welcome-title").focus();
  keyStore("client").set(clientKey);
  try {
    const { facts } = await fetchFragment("fragment", { key: clientKey });
    showSnippets({ facts, model: facts.models[0], workerKey, clientKey });
    byId("content").hidden = false;
  } catch (problem) {
    byId("stale").textContent = `${sentence(problem)} The home page has the line to join with.`;
  }
});
