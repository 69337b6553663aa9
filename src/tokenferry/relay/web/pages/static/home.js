import { byId } from "./dom.js";
import { showJoinLine } from "./joinline.js";
import { showOwnUse } from "./ownuse.js";
import { chosenModel, offerModels } from "./picker.js";
import { playground } from "./playground.js";
import { startSession } from "./session.js";
import { showSnippet } from "./snippets.js";

let facts;

function show() {
  const model = chosenModel();
  showSnippet({ facts, model, clientKey: session.key() });
  showJoinLine({ facts });
  playground.setModel({
    name: model,
    sees: facts.seeing.includes(model),
    queued: facts.queued.includes(model.toLowerCase()),
  });
}

const session = startSession({
  role: "client",
  keyless: "open" in document.body.dataset,
  path: () => "fragment",
  onKey(key) {
    playground.setKey(key);
    showOwnUse(key);
  },
  onFacts(latest) {
    facts = latest;
    offerModels(facts);
    show();
  },
});
byId("model").addEventListener("change", show);
