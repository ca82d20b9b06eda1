// The form in which the user writes a message and attaches files.
import { createButton, createElement, isSubmitKey, setText } from "./dom.js";
import { readFilePart } from "./files.js";

const MIB = 1024 * 1024;
const MAX_ATTACHMENT_BYTES = 5 * MIB; // Base64 adds a third, and the server accepts a message of 8 MiB

/**
 * The form. It calls `onSend(text, files)` with the file parts of the attachments, and `onStop()`.
 *
 * While `canSend()` is false, a submitted draft stays in the form. It is sent when `canSend()` becomes true, unless the
 * draft has changed or a response has started in the meantime.
 */
export class Composer {
  input = createElement("textarea", { rows: 1, placeholder: "Ask something", ariaLabel: "Message", dir: "auto" });
  #files = [];
  #isBusy = false;
  #isSendPending = false;
  #pendingReadCount = 0;
  #canSend;
  #onSend;
  #fileInput = createElement("input", { type: "file", multiple: true, hidden: true });
  #filesElement = createElement("div", { className: "attachments" });
  #errorElement = createElement("p", { className: "notice failed", role: "alert" });
  #sendButton = createButton("Send", () => this.#sendDraft(), { className: "primary" });
  #stopButton;

  constructor({ canSend, onSend, onStop }) {
    this.#canSend = canSend;
    this.#onSend = onSend;
    this.#stopButton = createButton("Stop", onStop, { className: "danger", hidden: true });
    const attachButton = createButton("Attach", () => this.#fileInput.click(), { className: "attach" });
    const controls = createElement("div", { className: "controls" }, this.input, attachButton);
    controls.append(this.#stopButton, this.#sendButton, this.#fileInput);
    this.element = createElement("div", { className: "composer" }, this.#errorElement, this.#filesElement, controls);

    this.input.addEventListener("keydown", (event) => {
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      this.#sendDraft();
    });
    this.input.addEventListener("input", () => this.cancelPendingSend());
    this.input.addEventListener("paste", (event) => {
      // A spreadsheet or a word processor puts both the text and a picture of it on the clipboard.
      if (!event.clipboardData.getData("text/plain")) this.attachFiles([...event.clipboardData.files]);
    });
    this.#fileInput.addEventListener("change", () => {
      this.attachFiles([...this.#fileInput.files]);
      this.#fileInput.value = "";
    });
  }

  /** Display Stop instead of Send if `isBusy`, and send a pending draft if that has become possible. */
  renderButtons({ isBusy, isStopping }) {
    this.#isBusy = isBusy;
    this.#sendButton.hidden = isBusy;
    this.#stopButton.hidden = !isBusy;
    this.#stopButton.ariaDisabled = isStopping;
    setText(this.#stopButton, isStopping ? "Stopping…" : "Stop");
    if (this.#isSendPending) this.#sendDraft();
  }

  cancelPendingSend() {
    this.#setSendPending(false);
  }

  /** Put the `text` and the file parts `files` of an unsent message back, before anything that was typed since. */
  restoreDraft(text, files) {
    this.input.value = [text, this.input.value].filter(Boolean).join("\n\n");
    this.#setFiles([...files, ...this.#files]);
  }

  /** Attach each File in `files` that is within the size limit. */
  async attachFiles(files) {
    const errors = [];
    this.#pendingReadCount++;
    for (const file of files) {
      const error = await this.#attachFile(file);
      if (error) errors.push(`${file.name} was not attached: ${error}.`);
    }
    this.#pendingReadCount--;
    setText(this.#errorElement, errors.join("\n"));
  }

  /** Attach the File `file`, or return the reason why that is impossible. */
  async #attachFile(file) {
    const attachedBytes = this.#files.reduce((total, part) => total + (part.url.length * 3) / 4, 0);
    if (file.size === 0) return "it is empty";
    if (attachedBytes + file.size > MAX_ATTACHMENT_BYTES) {
      return `the attachments of a message are limited to ${MAX_ATTACHMENT_BYTES / MIB} MiB`;
    }
    const part = await readFilePart(file).catch(() => null);
    if (!part) return "it cannot be read";
    this.#setFiles([...this.#files, part]);
    return null;
  }

  #setSendPending(isPending) {
    this.#isSendPending = isPending;
    this.#sendButton.ariaDisabled = isPending;
    setText(this.#sendButton, isPending ? "Sending…" : "Send");
  }

  #setFiles(files) {
    this.cancelPendingSend();
    this.#files = files;
    const chips = files.map((part) => {
      const removeFile = () => this.#setFiles(this.#files.filter((other) => other !== part));
      const removeButton = createButton("×", removeFile, { ariaLabel: `Remove ${part.filename}` });
      return createElement("span", { className: "attachment" }, createElement("span", {}, part.filename), removeButton);
    });
    this.#filesElement.replaceChildren(...chips);
  }

  #sendDraft() {
    const text = this.input.value;
    const files = this.#files;
    const isSendable = !this.#isBusy && this.#pendingReadCount === 0 && (text.trim() !== "" || files.length > 0);
    this.#setSendPending(isSendable && !this.#canSend());
    if (!isSendable || this.#isSendPending) return;
    this.input.value = "";
    this.#setFiles([]);
    setText(this.#errorElement, "");
    this.#onSend(text, files);
  }
}
