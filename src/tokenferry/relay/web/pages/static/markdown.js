// Has the relay render an answer's Markdown. If it will not, the answer stays as plain text.

import { call } from "./relay.js";

/** Render the turn's answer up to `end`. Resolves to whether the relay did. */
export async function renderAnswer(turn, key, end) {
  if (end <= turn.rendered) return true;
  try {
    const body = { text: turn.answer.slice(0, end) };
    const { html } = await (await call("markdown", { key, method: "POST", body })).json();
    if (end > turn.rendered) Object.assign(turn, { html, rendered: end });
    return true;
  } catch {
    return false;
  }
}
