// Draws a chat. A model's words go into text nodes, or come as HTML that the relay has made safe.

import { wasAsked } from "./conversation.js";
import { byId, element, setText } from "./dom.js";

const log = byId("chat");
const drawn = new WeakMap();

function add(turn) {
  const [question, reply] = [element("div", "turn user"), element("div", "turn assistant")];
  const parts = {
    question,
    thinking: element("details", "thinking"),
    thought: element("div"),
    answer: element("div", "answer"),
    markdown: element("div", "markdown"),
    plain: element("div", "plain"),
    status: element("p", "status"),
    note: element("p", "note"),
    error: element("p", "error"),
    rendered: 0,
  };
  if (turn.picture) {
    question.append(Object.assign(new Image(), { src: turn.picture, alt: "Your picture" }));
  }
  question.append(turn.question);
  question.dir = parts.answer.dir = "auto";
  parts.thinking.append(element("summary", "", "Thinking"), parts.thought);
  parts.thinking.open = !turn.answer;
  parts.answer.append(parts.markdown, parts.plain);
  reply.append(parts.thinking, parts.answer, parts.status, parts.note, parts.error);
  log.append(question, reply);
  drawn.set(turn, parts);
  return parts;
}

/** Show a new or changed turn, and follow the chat's end unless the reader has scrolled away. */
export function drawTurn(turn, status = "") {
  const follow = !drawn.has(turn) || log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const parts = drawn.get(turn) ?? add(turn);
  if (!wasAsked(turn)) parts.question.remove();
  if (turn.answer && !parts.answer.textContent) parts.thinking.open = false;
  parts.thinking.hidden = !turn.thinking;
  setText(parts.thought, turn.thinking);
  if (parts.rendered !== turn.rendered) parts.markdown.innerHTML = turn.html;
  parts.rendered = turn.rendered;
  setText(parts.plain, turn.answer.slice(turn.rendered));
  setText(parts.status, turn.answer || turn.thinking ? "" : status);
  setText(parts.note, turn.note);
  setText(parts.error, turn.error);
  if (follow) log.scrollTop = log.scrollHeight;
}

export function drawChat(turns) {
  log.replaceChildren();
  for (const turn of turns) {
    add(turn);
    drawTurn(turn);
  }
  log.scrollTop = log.scrollHeight;
}
