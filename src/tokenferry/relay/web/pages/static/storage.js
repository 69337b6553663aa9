// What this tab remembers. Where the browser refuses to store it, it lasts until a reload.

import { base } from "./relay.js";

/** A place for one JSON value. `set` returns whether the value will outlast a reload. */
export function remembered(what) {
  const name = `${base} ${what}`;
  let value = null;
  try {
    value = JSON.parse(sessionStorage.getItem(name));
  } catch {}
  return {
    get: () => value,
    set(fresh) {
      value = fresh;
      try {
        sessionStorage.removeItem(name); // or an older value would stay if this one does not fit
        if (fresh !== null) sessionStorage.setItem(name, JSON.stringify(fresh));
        return true;
      } catch {
        return false;
      }
    },
  };
}
