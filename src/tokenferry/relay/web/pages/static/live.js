// Keeps a page's regions filled from a fragment, and asks for a key when the relay wants one.

import { byId, morph, onSubmit, sentence, setText } from "./dom.js";
import { fetchFragment, keyInUrl, keyStore } from "./relay.js";

const POLL_MS = 2000;
const PATIENCE_MS = 15000;
const KEY = /^tfk_\w+$/i;

/** Returns the key in use and a way to refresh at once. `onFacts` runs after every refresh. */
export function live({ role, path, keyless, onFacts }) {
  const store = keyStore(role);
  const form = byId("key-form");
  let timer;
  let latest = 0;

  function show({ content, asking }) {
    byId("content").hidden = !content;
    byId("forget-key").hidden = !store.get();
    byId("use-key").hidden = asking || Boolean(store.get());
    form.hidden = !asking;
  }

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const key = store.get();
    if (!key && !keyless) return show({ content: false, asking: true });
    try {
      const signal = AbortSignal.timeout(PATIENCE_MS);
      const { facts, regions } = await fetchFragment(path, { key, signal });
      if (turn !== latest) return;
      const focused = document.activeElement;
      for (const region of regions) morph(byId(region.id), region);
      // A row that changes places loses the focus as it moves.
      if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
      onFacts(facts);
      setText(byId("stale"), "");
      show({ content: true, asking: !key && !form.hidden });
    } catch (problem) {
      if (turn !== latest) return;
      if ([401, 403].includes(problem.status)) {
        // Polling on would use up this address's allowance of refused keys.
        store.set(null);
        form.querySelector(".error").textContent = sentence(problem);
        show({ content: false, asking: true });
        if (!key || !keyless) return;
      } else {
        setText(byId("stale"), `${sentence(problem)} Trying again…`);
      }
    }
    timer = setTimeout(() => document.hidden || refresh(), POLL_MS);
  }

  onSubmit(form, async ({ key = "" }) => {
    if (!KEY.test(key)) throw new Error("that is not a tokenferry key; they start with tfk_");
    store.set(key);
    form.reset();
    await refresh();
  });
  byId("use-key").addEventListener("click", () => {
    show({ content: true, asking: true });
    form.elements.key.focus();
  });
  byId("forget-key").addEventListener("click", () => {
    store.set(null);
    location.replace(location.href.replace(/\/k\/tfk_\w*|#.*/gi, ""));
  });
  document.addEventListener("visibilitychange", () => document.hidden || refresh());

  const given = keyInUrl();
  if (KEY.test(given ?? "")) store.set(given);
  refresh();
  return { key: store.get, refresh };
}
