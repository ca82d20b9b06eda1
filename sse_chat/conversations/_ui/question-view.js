// The view of a user's message, with its editor.
import { createCopyButton } from "./copy-button.js";
import { createButton, createElement, isSubmitKey, setText } from "./dom.js";
import { createFileElement } from "./files.js";
import { getSourceText, listFiles } from "./messages.js";

export class QuestionView {
  #conversation;
  #message = null;
  #canAct = false;
  #filesElement = createElement("div", { className: "files" });
  #textElement = createElement("p", { className: "text", dir: "auto" });
  #editButton = createButton("Edit", () => this.#openEditor(getSourceText(this.#message)));
  #copyButton = createCopyButton(() => getSourceText(this.#message));
  #input = createElement("textarea", { ariaLabel: "Edited text", dir: "auto", rows: 2 });
  #saveButton = createButton("Save", () => this.#saveEdit(), { className: "primary" });
  #cancelButton = createButton("Cancel", () => this.#closeEditor());
  #editorElement = createElement(
    "div",
    { className: "editor" },
    this.#input,
    createElement("div", { className: "actions" }, this.#cancelButton, this.#saveButton),
  );
  #actionsElement = createElement("div", { className: "actions" }, this.#editButton, this.#copyButton);
  element = createElement(
    "article",
    { className: "question", ariaLabel: "You" },
    this.#filesElement,
    this.#textElement,
    this.#actionsElement,
  );

  constructor(conversation) {
    this.#conversation = conversation;
    this.#input.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.#closeEditor();
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      this.#saveEdit();
    });
  }

  /** Display `message`. `canAct` is whether it may be edited now. */
  renderMessage(message, { canAct }) {
    if (message !== this.#message) this.#filesElement.replaceChildren(...listFiles(message).map(createFileElement));
    this.#message = message;
    this.#canAct = canAct;
    setText(this.#textElement, getSourceText(message));
    this.#editButton.hidden = !canAct;
    this.#saveButton.disabled = !canAct;
    this.#copyButton.hidden = !getSourceText(message);
  }

  #openEditor(text) {
    this.#input.value = text;
    this.element.classList.add("editing");
    this.element.append(this.#editorElement);
    this.#input.focus();
  }

  #closeEditor() {
    this.element.classList.remove("editing");
    this.#editorElement.remove();
    this.#editButton.focus();
  }

  async #saveEdit() {
    const text = this.#input.value;
    if (!this.#canAct || (!text.trim() && listFiles(this.#message).length === 0)) return;
    this.#closeEditor();
    if (text === getSourceText(this.#message)) return;
    const isStored = await this.#conversation.editQuestion(this.#message, text);
    if (!isStored) this.#openEditor(text);
  }
}
