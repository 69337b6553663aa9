// Small things that every page does to its document.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Writing the same text again would drop the reader's selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function sentence({ message }) {
  return message.replace(/^./, (first) => first.toUpperCase()).replace(/[^.?!]$/, "$&.");
}

/** A refusal that names one of the form's fields calls it by its label, and goes to it. */
function showProblem(form, { message, field }) {
  const input = field && form.elements.namedItem(field);
  const label = input?.closest("label").querySelector("span").textContent;
  if (label) message = message.replace(`\`${field}\``, () => `“${label}”`);
  form.querySelector(".error").textContent = sentence({ message });
  input?.focus();
}

/** Run `act` for one submission of a form at a time, and show what it throws. */
export function onSubmit(form, act) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    form.querySelector(".error").textContent = "";
    try {
      await act();
    } catch (problem) {
      showProblem(form, problem);
    } finally {
      form.ariaBusy = "false";
    }
  });
}

/** Run `act` for a click on anything that matches, even if it is added later. */
export function onClick(selector, act) {
  document.addEventListener("click", ({ target }) => {
    const found = target.closest(selector);
    if (found) act(found);
  });
}

// The second half of a double click lands on whatever the first half has put under the pointer.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeatedClick, { capture: true });
