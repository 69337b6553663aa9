// Copy buttons, and keys that are masked on the screen but whole in whatever is copied.

import { byId, onClick } from "./dom.js";

let hidden = { mask: null, key: null };

export function masked(key) {
  hidden = { mask: `tfk_${"•".repeat(12)}${key.slice(-4)}`, key };
  return hidden.mask;
}

document.addEventListener("copy", (event) => {
  const selection = getSelection();
  // Only in a code box: a model's answer must not be able to put the key on the clipboard.
  const box = selection.anchorNode?.parentElement.closest(".code");
  if (!box?.contains(selection.focusNode)) return;
  const text = selection.getRangeAt(0).toString();
  event.clipboardData.setData(
    "text/plain",
    hidden.key ? text.replace(hidden.mask, hidden.key) : text,
  );
  event.preventDefault();
});

onClick("[data-copy]", (button) => {
  getSelection().selectAllChildren(byId(button.dataset.copy));
  // Unlike navigator.clipboard, this works on plain HTTP too.
  const copied = document.execCommand("copy");
  if (copied) getSelection().removeAllRanges();
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});
