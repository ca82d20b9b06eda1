// The list of the user's conversations.
import { createButton, createElement, setText } from "./dom.js";

/** The list from `api`. It calls `onSelect(id)` when the user opens a conversation, and `onDelete(id)` afterwards. */
export class ConversationList {
  #api;
  #handlers;
  #conversations = [];
  #nextCursor = null;
  #currentId = null;
  #latestRequestNumber = 0;
  #listElement = createElement("ul");
  #moreButton = createButton("Show more", () => this.#loadPage(this.#nextCursor), { hidden: true });
  #errorElement = createElement("p", { className: "notice failed", role: "alert" });
  element = createElement(
    "nav",
    { ariaLabel: "Conversations" },
    this.#errorElement,
    this.#listElement,
    this.#moreButton,
  );

  constructor(api, handlers) {
    this.#api = api;
    this.#handlers = handlers;
  }

  /** Load the first page again. */
  refreshList() {
    return this.#loadPage(null);
  }

  setCurrentId(conversationId) {
    this.#currentId = conversationId;
    this.#renderList();
  }

  async #loadPage(cursor) {
    const requestNumber = ++this.#latestRequestNumber;
    try {
      const page = await this.#api.listConversations(cursor);
      if (requestNumber !== this.#latestRequestNumber) return;
      this.#conversations = cursor ? [...this.#conversations, ...page.conversations] : page.conversations;
      this.#nextCursor = page.nextCursor;
      setText(this.#errorElement, "");
      this.#renderList();
    } catch (error) {
      setText(this.#errorElement, error.message);
    }
  }

  #renderList() {
    this.#listElement.replaceChildren(...this.#conversations.map((conversation) => this.#createItem(conversation)));
    this.#moreButton.hidden = !this.#nextCursor;
  }

  #createItem({ id, title }) {
    const label = title || "Untitled";
    const openButton = createButton(label, () => this.#handlers.onSelect(id), {
      className: "title",
      title: label,
      dir: "auto",
      ariaCurrent: id === this.#currentId,
    });
    const item = createElement("li");
    const showTitle = () => item.replaceChildren(openButton, deleteButton);
    const cancelButton = createButton("Cancel", () => {
      showTitle();
      deleteButton.focus();
    });
    const confirmButton = createButton("Delete", () => this.#deleteConversation(id), { className: "danger" });
    const askForConfirmation = () => {
      item.replaceChildren(openButton, confirmButton, cancelButton);
      cancelButton.focus();
    };
    const deleteButton = createButton("×", askForConfirmation, { className: "remove", ariaLabel: `Delete ${label}` });
    showTitle();
    return item;
  }

  async #deleteConversation(id) {
    try {
      await this.#api.deleteConversation(id);
    } catch (error) {
      setText(this.#errorElement, error.message);
      return;
    }
    this.#conversations = this.#conversations.filter((conversation) => conversation.id !== id);
    this.#renderList();
    this.#handlers.onDelete(id);
  }
}
