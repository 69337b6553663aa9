// The line that joins a GPU. It is built here because only the browser knows its own URL.

import { byId, setText } from "./dom.js";
import { printedBase } from "./relay.js";
import { onWindows, powerShellWord, shWord } from "./shells.js";

const UNIX = {
  word: shWord,
  withKey: (key) => `TOKENFERRY_KEY=${key} `,
  inTurn: (steps) => steps.join(" && "),
  python: "python3",
  programs: "tokenferry-env/bin/",
};
const POWERSHELL = {
  word: powerShellWord,
  withKey: (key) => `$env:TOKENFERRY_KEY='${key}'; `,
  // Windows comes with PowerShell 5.1, which has no &&.
  inTurn: (steps) => steps.reduceRight((rest, step) => `${step}; if ($?) { ${rest} }`),
  python: "py",
  programs: ".\\tokenferry-env\\Scripts\\",
};

function lineFor(system, installer, { source, key, base }) {
  const shell = system === "Windows" ? POWERSHELL : UNIX;
  const worker = (prefix = "") =>
    `${key ? shell.withKey(key) : ""}${prefix}tokenferry worker ${shell.word(base)}`;
  if (!source) return (system === "Colab" ? "!" : "") + worker();
  const install = `pip install -q ${shell.word(source)}`;
  if (system === "Colab") return `!${shell.inTurn([install, worker()])}`;
  if (installer === "uv") return worker(`uvx --from ${shell.word(source)} `);
  const { python, programs } = shell;
  return shell.inTurn([`${python} -m venv tokenferry-env`, programs + install, worker(programs)]);
}

const { system, installer } = byId("lend").elements;
let shown;

/** `workerKey` is the visitor's own, if they have one. */
export function showJoinLine(state) {
  const { facts, workerKey } = (shown = state);
  const base = printedBase(facts);
  const key = workerKey ?? (facts.openWorkers ? null : "YOUR_WORKER_KEY");
  const source = facts.source?.replace(/^install\//, () => `${base}/install/`);
  setText(byId("join-line"), lineFor(system.value, installer.value, { source, key, base }));
  byId("installer").hidden = !source || system.value === "Colab";
  const missing = facts.sourceIsSet
    ? "The operator's install source is neither a git URL nor a wheel that the relay can serve"
    : "The operator has set no install source";
  const notes = [
    !source && `${missing}, so ask them for a copy of tokenferry.`,
    system.value === "Windows" && "Paste it into PowerShell.",
    system.value === "Colab" && "Start your engine in the background first.",
    key && !workerKey && "Ask the operator for a worker key or an invite.",
  ];
  setText(byId("join-note"), notes.filter(Boolean).join(" "));
}

if (onWindows) system.value = "Windows";
byId("lend").addEventListener("change", () => showJoinLine(shown));
