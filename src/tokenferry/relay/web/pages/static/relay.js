// Where the relay is, which key to use, and how to call it.

const root = new URL("..", import.meta.url).href;
const keyed = root.match(/^(.*\/)k\/(tfk_\w*)\/+$/i);
// A key in the path would beat the one in a header, and must not get into printed lines.
const base = keyed ? keyed[1] : root;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function printedBase(facts) {
  return (facts.publicUrl || base).trim().replace(/\/+$/, "");
}

/** The key of one role, for this tab and this relay. */
export function keyStore(role) {
  const name = `${base} ${role}`;
  return {
    get: () => sessionStorage.getItem(name),
    set: (key) => (key ? sessionStorage.setItem(name, key) : sessionStorage.removeItem(name)),
  };
}

export function keyInUrl() {
  const url = new URL(location);
  const key = url.searchParams.get("key");
  if (key !== null) {
    url.searchParams.delete("key");
    history.replaceState(null, "", url);
  }
  return key ?? keyed?.[2];
}

/** Resolves to a successful response. Throws a Refusal with the relay's own words otherwise. */
export async function call(path, { key, method = "GET", body, signal } = {}) {
  const headers = {};
  if (key) headers.authorization = `Bearer ${key}`;
  if (body) headers["content-type"] = "application/json";
  let response;
  try {
    response = await fetch(base + path, { method, headers, signal, body: JSON.stringify(body) });
  } catch {
    throw new Refusal("the relay cannot be reached", 0);
  }
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new Refusal(message ?? `the relay answered ${response.status}`, response.status);
}

/** A fragment's regions, and the facts that it carries for scripts. */
export async function fetchFragment(path, options) {
  const template = document.createElement("template");
  template.innerHTML = await (await call(path, options)).text();
  const [facts, ...regions] = template.content.children;
  return { facts: JSON.parse(facts.value), regions };
}
