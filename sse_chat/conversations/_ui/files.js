// File parts: reading the user's attachments, and displaying a part.
import { createButton, createElement, createLink } from "./dom.js";

const PREVIEW_MAX_SIDE_PX = 1024;
const DOWNLOAD_URL_LIFETIME_MS = 60_000;

/** Return a file part with the content of the File `file`. */
export async function readFilePart(file) {
  const mediaType = file.type || "application/octet-stream";
  const bytes = new Uint8Array(await file.arrayBuffer());
  return { type: "file", mediaType, filename: file.name, url: `data:${mediaType};base64,${bytes.toBase64()}` };
}

/** Create the element for the file part `part`. A remote file is only a link, so that displaying it sends nothing. */
export function createFileElement(part) {
  const name = part.filename || part.mediaType;
  if (!part.url.startsWith("data:")) return createElement("div", { className: "file" }, createLink(part.url, name));
  const downloadButton = createButton(name, () => downloadFile(part), { className: "link", title: "Download" });
  const element = createElement("div", { className: "file" }, downloadButton);
  if (part.mediaType.startsWith("image/")) {
    createPreview(part, name).then(
      (preview) => element.prepend(preview),
      () => {}, // the browser cannot decode the format, so only the name is displayed
    );
  }
  return element;
}

/** Draw the image in `part` on a canvas. Unlike an `img`, it needs no `img-src data:` in a Content-Security-Policy. */
async function createPreview(part, name) {
  const bitmap = await createImageBitmap(createBlob(part));
  const scale = Math.min(1, PREVIEW_MAX_SIDE_PX / Math.max(bitmap.width, bitmap.height));
  const size = { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) };
  const canvas = createElement("canvas", { ...size, role: "img", ariaLabel: name });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, size.width, size.height);
  bitmap.close();
  return canvas;
}

function downloadFile(part) {
  const url = URL.createObjectURL(createBlob(part));
  createElement("a", { href: url, download: part.filename || part.mediaType.replace("/", ".") }).click();
  setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
}

/** Return the content of `part`. The type is generic, so that an HTML or SVG file never runs in this origin. */
function createBlob(part) {
  const separatorIndex = part.url.indexOf(",");
  const data = part.url.slice(separatorIndex + 1);
  const isBase64 = part.url.slice(0, separatorIndex).endsWith(";base64");
  const content = isBase64 ? Uint8Array.fromBase64(data) : decodeURIComponent(data);
  return new Blob([content], { type: "application/octet-stream" });
}
