// The choice of a model, which the playground and the snippets share.

import { byId } from "./dom.js";
import { morph } from "./morph.js";
import { remembered } from "./storage.js";

const select = byId("model");
const stored = remembered("model");

export const chosenModel = () => select.value;
export const rememberModel = () => stored.set(select.value);

/** A chosen model stays chosen while it is away, so that no prompt goes to another unawares. */
export function offerModels({ models, defaultModel }) {
  const chosen = select.value || stored.get() || defaultModel || models[0] || "";
  const options = models.map((name) => new Option(name, name));
  if (chosen && !models.includes(chosen)) options.push(new Option(`${chosen} (offline)`, chosen));
  for (const option of options) option.dataset.key = option.value;
  const fresh = document.createElement("select");
  fresh.append(...(options.length ? options : [new Option("No chat model", "")]));
  morph(select, fresh);
  if (select.value !== chosen) select.value = chosen;
}

select.addEventListener("change", rememberModel);
