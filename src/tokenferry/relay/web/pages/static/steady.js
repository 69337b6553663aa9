// While the pointer is among a table's buttons, no row comes, goes or moves. Figures still change.

let aiming = false;

document.addEventListener("pointermove", ({ target, pointerType }) => {
  aiming = pointerType !== "touch" && Boolean(target.closest(".actions"));
});
document.documentElement.addEventListener("pointerleave", releaseRows);

export function releaseRows() {
  aiming = false;
}

function asGone(row) {
  const copy = row.cloneNode(true);
  copy.classList.add("gone");
  for (const button of copy.querySelectorAll("button")) button.disabled = true;
  return copy;
}

/** Give the fresh regions' tables the rows that are on the screen, in their order. */
export function holdRows(regions) {
  if (!aiming) return;
  for (const fresh of regions.flatMap((region) => [...region.querySelectorAll("tbody[id]")])) {
    const shown = [...(document.getElementById(fresh.id)?.rows ?? [])];
    const rows = new Map([...fresh.rows].map((row) => [row.dataset.key, row]));
    fresh.replaceChildren(...shown.map((row) => rows.get(row.dataset.key) ?? asGone(row)));
  }
}
