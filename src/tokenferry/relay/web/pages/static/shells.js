// Quoting text as one word for each shell, and which shell the visitor is likely to have.

export const onWindows = /Windows/.test(navigator.userAgent);

export function shWord(text) {
  return /^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** PowerShell takes curly quotes for straight ones, so those are doubled too. */
export function powerShellWord(text) {
  return `'${text.replace(/['‘’‚‛]/g, "$&$&")}'`;
}
