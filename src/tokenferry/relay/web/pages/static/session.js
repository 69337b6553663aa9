// A live page and its visitor's key: asking for one, keeping it, and dropping one that is refused.

import { byId, onSubmit, sentence } from "./dom.js";
import { live } from "./live.js";
import { takeKeyFromUrl } from "./relay.js";
import { remembered } from "./storage.js";

const KEY = /^tfk_\w+$/i;
const NOT_A_KEY = { message: "that is not a tokenferry key; they start with tfk_" };

/** `onKey` runs at the start and whenever the key changes. Other options are those of `live`. */
export function startSession({ role, keyless, onKey, ...options }) {
  const stored = remembered(`${role} key`);
  const form = byId("key-form");
  const page = live({ ...options, key: stored.get, onRefused });

  function ask(asking, problem) {
    form.hidden = !asking;
    form.querySelector(".error").textContent = problem ? sentence(problem) : "";
    byId("key-cancel").hidden = !(keyless || stored.get());
    byId("forget-key").hidden = !stored.get();
    byId("use-key").hidden = asking || Boolean(stored.get());
    if (asking) form.elements.key.focus();
  }

  function use(key, problem) {
    const usable = Boolean(key || keyless);
    stored.set(key);
    onKey(key);
    byId("content").hidden = true;
    ask(!usable || Boolean(problem), problem);
    return usable ? page.refresh() : page.stop();
  }

  function onRefused(problem) {
    if (!stored.get()) keyless = false; // the relay is no longer open
    use(null, problem);
  }

  onSubmit(form, () => {
    const key = form.elements.key.value.trim();
    if (!KEY.test(key)) throw NOT_A_KEY;
    form.reset();
    return use(key);
  });
  byId("use-key").addEventListener("click", () => ask(true));
  byId("key-cancel").addEventListener("click", () => ask(false));
  byId("forget-key").addEventListener("click", () => {
    use(null);
    location.reload(); // which leaves nothing of what the key showed
  });

  const given = takeKeyFromUrl();
  if (given === null) use(stored.get());
  else if (KEY.test(given)) use(given);
  else use(stored.get(), NOT_A_KEY);
  return { key: stored.get, refresh: () => (stored.get() || keyless) && page.refresh() };
}
