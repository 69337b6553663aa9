// The lines that people copy. They are built here because only the browser knows its own URL.

import { byId, setText } from "./dom.js";
import { printedBase } from "./relay.js";

const word = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
// JSON's strings are valid in Python and JavaScript alike.
const string = JSON.stringify;
const question = string("Hello!");
const messages = `[{"role": "user", "content": ${question}}]`;

// Gemini's SDK puts a model's name into the URL as it is, and refuses some names however spelt.
const inPath = (name) => encodeURI(name).replaceAll("&", "%26").replaceAll("..", "%2E%2E");
const BEYOND_GEMINI = /[?#%\\]|(^|\/)\.\.?($|[/;])/;

const SNIPPETS = {
  curl: (base, model, key) => `curl \\
  ${word(`${base}/v1/chat/completions`)} \\
${key ? `  -H ${word(`Authorization: Bearer ${key}`)} \\\n` : ""}\
  -H 'Content-Type: application/json' \\
  -d ${word(`{"model": ${string(model)},\n       "messages": ${messages}}`)}`,

  OpenAI: (base, model, key) => `from openai import OpenAI

client = OpenAI(
    base_url=${string(`${base}/v1`)},
    api_key=${string(key ?? "none")},
)
reply = client.chat.completions.create(
    model=${string(model)},
    messages=${messages},
)
print(reply.choices[0].message.content)`,

  Anthropic: (base, model, key) => `from anthropic import Anthropic

client = Anthropic(
    base_url=${string(base)},
    api_key=${string(key ?? "none")},
)
reply = client.messages.create(
    model=${string(model)},
    max_tokens=1024,
    messages=${messages},
)
print("".join(part.text for part in reply.content if part.type == "text"))`,

  Gemini: (base, model, key) => `from google import genai

client = genai.Client(
    http_options={"base_url": ${string(base)}},
    api_key=${string(key ?? "none")},
)
reply = client.models.generate_content(
    model=${string(inPath(model))},
    contents=${question},
)
print(reply.text)`,

  Ollama: (base, model, key) => `from ollama import Client

client = Client(
    host=${string(base)},
${key ? `    headers={"Authorization": "Bearer ${key}"},\n` : ""}\
)
reply = client.chat(
    model=${string(model)},
    messages=${messages},
)
print(reply.message.content)`,

  JavaScript: (base, model, key) => `const url =
  ${string(`${base}/v1/chat/completions`)};
const response = await fetch(url, {
  method: "POST",
  headers: { "Content-Type": "application/json"${key ? `, Authorization: "Bearer ${key}"` : ""} },
  body: JSON.stringify({
    model: ${string(model)},
    messages: ${messages},
  }),
});
console.log((await response.json()).choices[0].message.content);`,
};

const JOIN_LINES = {
  uv: (source, key, base) => `${key}uvx --from ${source} tokenferry worker ${base}`,
  pip: (source, key, base) =>
    `python3 -m venv tokenferry-env && tokenferry-env/bin/pip install -q ${source} && ` +
    `${key}tokenferry-env/bin/tokenferry worker ${base}`,
  Colab: (source, key, base) => `!pip install -q ${source} && ${key}tokenferry worker ${base}`,
};

const chosen = (name) => document.querySelector(`input[name=${name}]:checked`).value;

function showSnippet({ facts, model, clientKey }) {
  const key = clientKey ?? (facts.openClients ? null : "YOUR_CLIENT_KEY");
  setText(byId("snippet"), SNIPPETS[chosen("sdk")](printedBase(facts), model || "MODEL", key));
  const notes = [
    !model && "No chat model is shared just now; put one's name in place of MODEL.",
    chosen("sdk") === "Gemini" &&
      BEYOND_GEMINI.test(model) &&
      "This SDK refuses this model's name; ask the operator for an alias.",
    key && !clientKey && "Put your key in place of YOUR_CLIENT_KEY.",
  ];
  setText(byId("snippet-note"), notes.filter(Boolean).join(" "));
}

function showJoinLine({ facts, workerKey }) {
  const base = printedBase(facts);
  const secret = workerKey ?? (facts.openWorkers ? null : "YOUR_WORKER_KEY");
  const key = secret ? `TOKENFERRY_KEY=${secret} ` : "";
  const source = facts.source?.replace(/^install\//, () => `${base}/install/`);
  const line = source
    ? JOIN_LINES[chosen("host")](word(source), key, word(base))
    : `${key}tokenferry worker ${word(base)}`;
  setText(byId("join-line"), line);
  byId("lend").querySelector(".choices").hidden = !source;
  const missing = facts.sourceIsSet
    ? "The operator's install source is neither a git URL nor a wheel that the relay can serve"
    : "The operator has set no install source";
  const notes = [
    !source && `${missing}, so ask them for a copy of tokenferry.`,
    source && chosen("host") === "Colab" && "Start your engine in the background first.",
    secret && !workerKey && "Ask the operator for a worker key or an invite.",
  ];
  setText(byId("join-note"), notes.filter(Boolean).join(" "));
}

let shown;

/** `state` has the fragment's facts, a model, and the visitor's own keys if they may be printed. */
export function showSnippets(state) {
  shown = state;
  showSnippet(state);
  showJoinLine(state);
}

for (const id of ["use", "lend"]) byId(id).addEventListener("change", () => showSnippets(shown));
