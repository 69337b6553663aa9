// A streamed chat, which this tab keeps for as long as it has the same key.

import { drawChat, drawTurn } from "./bubbles.js";
import { messagesOf, newerHalf, newTurn, wasAsked } from "./conversation.js";
import { byId, sentence, setText } from "./dom.js";
import { renderAnswer } from "./markdown.js";
import { rememberModel } from "./picker.js";
import { attachedPicture, attachPicture } from "./picture.js";
import { call } from "./relay.js";
import { remembered } from "./storage.js";
import { choicesOf } from "./stream.js";

const RENDER_MS = 1000;
const ENDINGS = new Map([
  ["length", "The answer reached its token limit."],
  ["content_filter", "The engine's filter ended the answer."],
]);
const [form, input] = [byId("chat-form"), byId("message")];
const stored = remembered("chat");

let key = null;
let model = {};
let turns = [];
/** What Undo would bring back. */
let earlier = null;
/** The turn that is being answered, and the way to stop that. */
let running = null;
let tooLong = false;

function showControls() {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").disabled = Boolean(running) || !model.name;
  byId("stop").disabled = !running;
  byId("attach").hidden = !model.sees;
  byId("undo").hidden = !earlier;
  byId("clear").disabled = !turns.length;
  byId("too-long").hidden = !tooLong;
  byId("chat").ariaBusy = String(Boolean(running));
  if (hadFocus && !document.activeElement.matches(":enabled")) input.focus({ preventScroll: true });
}

function draw(turn) {
  const waiting = model.queued
    ? "Queued: every slot for this model is busy."
    : "Waiting for the model…";
  if (turns.includes(turn)) drawTurn(turn, running?.turn === turn ? waiting : "");
}

function save() {
  const kept = stored.set(turns.length ? { key, turns } : null) || !turns.length;
  setText(byId("unkept"), kept ? "" : "The browser cannot keep this chat through a reload.");
}

function replaceTurns(fresh, undone = null) {
  running?.controller.abort();
  [turns, earlier, tooLong] = [fresh, undone, false];
  drawChat(turns);
  save();
  showControls();
}

async function stream(turn, signal) {
  const body = { model: model.name, messages: messagesOf(turns), stream: true };
  const response = await call("v1/chat/completions", { key, method: "POST", body, signal });
  let nextRender = Date.now() + RENDER_MS;
  for await (const { delta, finish_reason: ending } of choicesOf(response)) {
    turn.thinking += delta.reasoning_content ?? "";
    turn.answer += delta.content ?? "";
    turn.note = ENDINGS.get(ending) ?? turn.note;
    draw(turn);
    if (Date.now() < nextRender) continue;
    nextRender = Infinity;
    renderAnswer(turn, key, turn.answer.lastIndexOf("\n") + 1).then((done) => {
      if (done) nextRender = Date.now() + RENDER_MS;
      draw(turn);
    });
  }
  if (!turn.answer.trim()) turn.note ||= "The model gave an empty answer.";
}

/** A question that got nothing goes back to its writer, to be changed or sent again. */
function fail(turn, problem) {
  turn.error = sentence(problem);
  if (turn.answer) return;
  input.value = [turn.question, input.value].filter(Boolean).join("\n\n");
  attachPicture(attachedPicture() ?? turn.picture);
  Object.assign(turn, { question: "", picture: null });
  tooLong = problem.code === "context_length_exceeded" && turns.some(wasAsked);
}

async function ask(turn) {
  const controller = new AbortController();
  [running, earlier, tooLong] = [{ turn, controller }, null, false];
  turns.push(turn);
  draw(turn);
  showControls();
  try {
    await stream(turn, controller.signal);
  } catch (problem) {
    if (controller.signal.aborted) turn.note = "Stopped.";
    else fail(turn, problem);
  }
  running = null;
  draw(turn);
  showControls();
  save();
  form.dispatchEvent(new Event("answered"));
  if (turns.includes(turn) && (await renderAnswer(turn, key, turn.answer.length))) {
    draw(turn);
    save();
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const turn = newTurn(input.value.trim(), attachedPicture());
  if (running || !model.name || !wasAsked(turn)) return;
  input.value = "";
  attachPicture(null);
  rememberModel();
  ask(turn);
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
byId("stop").addEventListener("click", () => running?.controller.abort());
byId("clear").addEventListener("click", () => replaceTurns([], turns));
byId("shorten").addEventListener("click", () => replaceTurns(newerHalf(turns), turns));
byId("undo").addEventListener("click", () => replaceTurns(earlier));
// Before the browser breaks the connection, which would look like a failure.
addEventListener("beforeunload", () => {
  if (!running) return;
  running.controller.abort();
  running.turn.note = "Stopped.";
  save();
});

export const playground = {
  /** One person's chat is never shown to, or sent for, the holder of another key. */
  setKey(fresh) {
    key = fresh;
    input.value = "";
    attachPicture(null);
    replaceTurns(stored.get()?.key === key ? stored.get().turns : []);
  },
  /** Its `name`, whether it `sees` pictures, and whether this visitor is `queued` for it. */
  setModel(fresh) {
    model = fresh;
    if (running) draw(running.turn);
    showControls();
  },
};
