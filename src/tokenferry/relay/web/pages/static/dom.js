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

const keyOf = (node) => node.dataset?.key;

/**
 * Make `old`'s children like `fresh`'s with the fewest changes, so that focus and selection last.
 * A node with a data-key only ever becomes its namesake: a focused Ban button keeps its worker.
 */
export function morph(old, fresh) {
  const isList = [...fresh.children].some(keyOf);
  const wanted = [...(isList ? fresh.children : fresh.childNodes)];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of isList ? [...old.childNodes] : []) {
    if (keys.has(keyOf(node))) keyed.set(keyOf(node), node);
    else node.remove();
  }
  let next = old.firstChild;
  for (const node of wanted) {
    const alike = next?.nodeName === node.nodeName && !keyOf(next) ? next : undefined;
    const twin = keyOf(node) ? keyed.get(keyOf(node)) : alike;
    if (twin && !twin.isEqualNode(node)) update(twin, node);
    if (twin === next) next = next.nextSibling;
    else old.insertBefore(twin ?? node, next);
  }
  while (next) {
    const gone = next;
    next = next.nextSibling;
    gone.remove();
  }
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  morph(old, fresh);
}

/** Hand a form's filled fields to `act`, one submission at a time, and show what it throws. */
export function onSubmit(form, act) {
  const error = form.querySelector(".error");
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    error.textContent = "";
    const fields = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
    try {
      await act(Object.fromEntries(fields.filter(([, value]) => value)));
    } catch (problem) {
      error.textContent = sentence(problem);
    } finally {
      form.ariaBusy = "false";
    }
  });
}

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset?.copy) return;
  const source = byId(target.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    target.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(source); // a page on plain HTTP has no clipboard
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
