// The scrolling list of a conversation's messages.
import { AutoScroller } from "./auto-scroller.js";
import { createButton, createElement, updateChildren } from "./dom.js";
import { isRunning } from "./messages.js";
import { DETACHED_NOTICE } from "./notices.js";
import { QuestionView } from "./question-view.js";
import { ResponseView } from "./response-view.js";

const PAGE_SIZE = 100;

/** The list for `conversation`. It displays the latest messages, and earlier ones on request. */
export class MessageList {
  #conversation;
  #firstIndex = null; // the index of the first displayed message, once there are messages
  #entries = new Map(); // the view of each displayed message, and the arguments of its last `renderMessage`
  #earlierButton = createButton("Show earlier messages", () => this.#showEarlierMessages());
  #detachedNotice = createElement("p", { className: "notice" }, DETACHED_NOTICE);
  #contentElement = createElement("div", { className: "messages" });
  #logElement = createElement(
    "div",
    { className: "log", role: "log", ariaLabel: "Conversation", tabIndex: 0 },
    this.#contentElement,
  );
  scroller = new AutoScroller(this.#logElement, this.#contentElement);
  element = createElement("div", { className: "log-frame" }, this.#logElement, this.scroller.jumpButton);

  constructor(conversation) {
    this.#conversation = conversation;
  }

  renderMessages() {
    const { detachedMessages, messages, isIdle } = this.#conversation;
    const allMessages = [...detachedMessages, ...messages];
    if (allMessages.length > 0) {
      const latestPageIndex = Math.max(0, allMessages.length - PAGE_SIZE);
      this.#firstIndex = Math.min(this.#firstIndex ?? latestPageIndex, latestPageIndex);
    }
    const previousEntries = this.#entries;
    this.#entries = new Map();
    const elements = this.#firstIndex > 0 ? [this.#earlierButton] : [];
    for (let index = this.#firstIndex ?? 0; index < allMessages.length; index++) {
      const message = allMessages[index];
      const context = { isLast: index === allMessages.length - 1, canAct: isIdle && index >= detachedMessages.length };
      const entry = this.#updateEntry(previousEntries.get(index), message, context);
      this.#entries.set(index, entry);
      elements.push(entry.view.element);
      if (index === detachedMessages.length - 1) elements.push(this.#detachedNotice);
    }
    updateChildren(this.#contentElement, elements);
  }

  /** Render `message` with `context` if either may have changed since `previousEntry`, and return the new entry. */
  #updateEntry(previousEntry, message, context) {
    const previousMessage = previousEntry?.message;
    const isSameMessage = previousMessage?.id === message.id && previousMessage.role === message.role;
    const View = message.role === "user" ? QuestionView : ResponseView;
    const view = isSameMessage ? previousEntry.view : new View(this.#conversation);
    const isUnchanged =
      previousMessage === message &&
      !(context.isLast || previousEntry.context.isLast || isRunning(message)) &&
      context.canAct === previousEntry.context.canAct;
    if (!isUnchanged) view.renderMessage(message, context);
    return { view, message, context };
  }

  #showEarlierMessages() {
    const distanceToEnd = this.#logElement.scrollHeight - this.#logElement.scrollTop;
    this.#firstIndex = Math.max(0, this.#firstIndex - PAGE_SIZE);
    this.renderMessages();
    this.#logElement.scrollTop = this.#logElement.scrollHeight - distanceToEnd;
  }
}
