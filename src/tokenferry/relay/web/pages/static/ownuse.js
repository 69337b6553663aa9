// What the visitor has used, and has left. It costs the relay a report, so it is fetched seldom.

import { byId } from "./dom.js";
import { morph } from "./morph.js";
import { fetchFragment } from "./relay.js";

const EVERY_MS = 60000;
let key = null;

async function refresh() {
  const asked = key;
  // The page's own poll reports a relay that is away, or a key that is refused.
  const fragment = await fetchFragment("fragment/use", { key }).catch(() => null);
  if (fragment && asked === key) morph(byId("own-use"), fragment.regions[0]);
}

export function showOwnUse(fresh) {
  key = fresh;
  byId("own-use").replaceChildren();
  if (key) refresh();
}

byId("chat-form").addEventListener("answered", refresh);
setInterval(() => key && !document.hidden && refresh(), EVERY_MS);
