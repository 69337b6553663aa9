import { byId, morph } from "./dom.js";
import { live } from "./live.js";
import { playground } from "./playground.js";
import { showSnippets } from "./snippets.js";

const select = byId("model");
let facts;

/** A chosen model stays chosen while it is away, so that no prompt goes to another unawares. */
function offer(models) {
  const chosen = select.value;
  const options = models.map((name) => new Option(name, name));
  if (chosen && !models.includes(chosen)) options.push(new Option(`${chosen} (offline)`, chosen));
  for (const option of options) option.dataset.key = option.value;
  const fresh = document.createElement("select");
  fresh.append(...(options.length ? options : [new Option("No chat model", "")]));
  morph(select, fresh);
  const wanted = chosen || (models[0] ?? "");
  if (select.value !== wanted) select.value = wanted;
  byId("send").disabled = !select.value;
}

const session = live({
  role: "client",
  path: "fragment",
  keyless: "open" in document.body.dataset,
  onFacts(latest) {
    facts = latest;
    offer(facts.models);
    showSnippets({ facts, model: select.value });
  },
});
select.addEventListener("change", () => showSnippets({ facts, model: select.value }));
playground(session.key);
