// The picture that goes with the next message: chosen or pasted, and made small enough to send.

import { byId, setText } from "./dom.js";

const LONGEST_SIDE = 1280;
const chooser = byId("picture-file");
let attached = null;

async function asJpeg(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // or what is transparent would be black
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export const attachedPicture = () => attached;

/** `url` is a data URL, or null for none. */
export function attachPicture(url) {
  attached = url;
  byId("attached").hidden = !url;
  if (url) byId("attached").querySelector("img").src = url;
}

async function take(file) {
  setText(byId("chat-problem"), "");
  try {
    attachPicture(await asJpeg(file));
  } catch {
    setText(byId("chat-problem"), `This browser cannot read ${file.name} as a picture.`);
  }
  chooser.value = "";
}

byId("attach").addEventListener("click", () => chooser.click());
byId("detach").addEventListener("click", () => attachPicture(null));
chooser.addEventListener("change", () => chooser.files.length && take(chooser.files[0]));
byId("message").addEventListener("paste", ({ clipboardData: { files, types } }) => {
  // Text copied from a spreadsheet comes with a picture of itself.
  if (files.length && !types.includes("text/plain")) take(files[0]);
});
