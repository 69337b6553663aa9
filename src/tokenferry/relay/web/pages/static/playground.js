// A streamed chat. Whatever a model writes goes into text nodes and nowhere else.

import { byId, element, sentence } from "./dom.js";
import { call } from "./relay.js";

const ENDINGS = {
  length: "The answer reached its token limit.",
  content_filter: "The engine's filter ended the answer.",
};

/** A stream's choices. Throws unless it ends as a whole answer does. */
async function* choicesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection broke before the answer was finished");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield* event.choices;
    }
  }
}

/** Change the log, and follow its end unless the reader has scrolled away. */
function following(change) {
  const log = byId("chat");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function addTurn(prompt) {
  const [question, reply] = [element("div", "turn user", prompt), element("div", "turn assistant")];
  const [thinking, answer] = [element("details", "thinking"), element("div", "answer")];
  const [thought, text] = [new Text(), new Text()];
  question.dir = answer.dir = "auto";
  thinking.append(element("summary", "", "Thinking"), thought);
  thinking.hidden = thinking.open = true;
  answer.append(text);
  reply.append(thinking, answer);
  byId("chat").append(question, reply);
  byId("chat").scrollTop = byId("chat").scrollHeight;
  return {
    text,
    add({ content, reasoning_content: reasoning }) {
      if (reasoning) thinking.hidden = false;
      if (content && !text.length) thinking.open = false;
      thought.appendData(reasoning ?? "");
      text.appendData(content ?? "");
    },
    note: (kind, words) => following(() => reply.append(element("p", kind, words))),
  };
}

export function playground(key) {
  const [form, input] = [byId("chat-form"), byId("message")];
  let history = [];
  let running = null;

  function setRunning(controller) {
    running = controller;
    byId("stop").hidden = !running;
    byId("send").hidden = Boolean(running);
    byId("chat").ariaBusy = String(Boolean(running));
    if ([document.body, byId("send"), byId("stop")].includes(document.activeElement)) {
      input.focus({ preventScroll: true });
    }
  }

  async function ask(model, prompt) {
    const conversation = history;
    const question = { role: "user", content: prompt };
    const body = { model, messages: [...conversation, question], stream: true };
    const turn = addTurn(prompt);
    setRunning(new AbortController());
    const { signal } = running;
    try {
      const options = { key: key(), method: "POST", body, signal };
      for await (const choice of choicesOf(await call("v1/chat/completions", options))) {
        following(() => turn.add(choice.delta));
        if (choice.finish_reason in ENDINGS) turn.note("note", ENDINGS[choice.finish_reason]);
      }
    } catch (problem) {
      if (signal.aborted) turn.note("note", "Stopped.");
      else turn.note("error", sentence(problem));
      if (!signal.aborted && !turn.text.length) input.value ||= prompt;
    }
    // Many chat templates refuse two user turns in a row, so an unanswered one is left out.
    if (turn.text.length) conversation.push(question, { role: "assistant", content: turn.text.data });
    setRunning(null);
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const [model, prompt] = [byId("model").value, input.value.trim()];
    if (running || !model || !prompt) return;
    input.value = "";
    ask(model, prompt);
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    byId("chat").replaceChildren();
  });
}
