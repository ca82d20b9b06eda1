// The view of an assistant message.
import { createBlockView } from "./block-views.js";
import { createCopyButton } from "./copy-button.js";
import { createButton, createElement, createLink, setText, updateChildren } from "./dom.js";
import { getSourceText, hasOutput, hasToolCalls, isIncomplete, isRunning, listBlocks } from "./messages.js";
import { REPEATED_TOOL_NOTICE, describeProgress, describeResponse, describeStatistics } from "./notices.js";

export class ResponseView {
  #conversation;
  #message;
  #blockViews = new Map();
  #blocksElement = createElement("div", { className: "blocks" });
  #sourcesElement = createElement("ol", { className: "sources", ariaLabel: "Sources" });
  #noticeElement = createElement("p", { className: "notice", role: "status" });
  #statusElement = createElement("p", { className: "status" });
  #copyButton = createCopyButton(() => getSourceText(this.#message));
  #continueButton = createButton("Continue", () => this.#conversation.continueResponse());
  #regenerateButton = createButton("", () => this.#requestRegeneration());
  #confirmationElement = createElement(
    "p",
    { className: "notice confirmation", role: "status" },
    `${REPEATED_TOOL_NOTICE} `,
    createButton("Regenerate anyway", () => this.#conversation.regenerateResponse(), { className: "danger" }),
  );
  element = createElement(
    "article",
    { ariaLabel: "Assistant" },
    this.#blocksElement,
    this.#sourcesElement,
    this.#noticeElement,
    this.#statusElement,
    createElement("div", { className: "actions" }, this.#continueButton, this.#regenerateButton, this.#copyButton),
  );

  constructor(conversation) {
    this.#conversation = conversation;
  }

  /** Display `message`. `isLast` is whether it ends the conversation, and `canAct` whether it may be changed now. */
  renderMessage(message, { isLast, canAct }) {
    this.#message = message;
    const { status } = message.metadata;
    const run = isRunning(message) ? this.#conversation.run : null;
    this.element.className = `response ${status}`;
    this.element.ariaBusy = isRunning(message);
    this.#renderBlocks(message, { canAct: canAct && isLast, isRunning: isRunning(message) });
    this.#renderSources(message);
    setText(this.#noticeElement, run ? describeProgress(message, run) : describeResponse(message, isLast));
    setText(this.#statusElement, run ? (run.isStopping ? "Stopping…" : "") : describeStatistics(message));

    const hasFailed = status === "failed" || status === "interrupted" || !hasOutput(message);
    setText(this.#regenerateButton, hasFailed ? "Retry" : "Regenerate");
    // A retry would hide the tools' results from the model, which might then repeat their actions.
    this.#regenerateButton.hidden = !(canAct && isLast) || (hasFailed && hasToolCalls(message));
    this.#continueButton.hidden = !(canAct && isLast && isIncomplete(message) && hasOutput(message));
    if (this.#regenerateButton.hidden) this.#confirmationElement.remove();
    this.#copyButton.hidden = isRunning(message) || !getSourceText(message);
  }

  /** Regenerate the response. If one of its tools has run, show or hide the request for confirmation instead. */
  #requestRegeneration() {
    if (!this.#message.metadata.hasToolResults) this.#conversation.regenerateResponse();
    else if (this.#confirmationElement.isConnected) this.#confirmationElement.remove();
    else this.element.append(this.#confirmationElement);
  }

  #renderBlocks(message, context) {
    const previousViews = this.#blockViews;
    const countsByType = new Map();
    const onDecision = (part, isApproved) => this.#conversation.recordDecision(part, isApproved);
    this.#blockViews = new Map();
    for (const block of listBlocks(message)) {
      const index = countsByType.get(block.type) ?? 0;
      countsByType.set(block.type, index + 1);
      const key = `${index} ${block.type}`;
      const view = previousViews.get(key) ?? createBlockView(block, onDecision);
      view.renderBlock(block, context);
      this.#blockViews.set(key, view);
    }
    const elements = Array.from(this.#blockViews.values(), (view) => view.element);
    updateChildren(this.#blocksElement, elements);
  }

  #renderSources(message) {
    const sources = message.parts.filter((part) => part.type.startsWith("source-"));
    if (sources.length === this.#sourcesElement.childElementCount) return;
    const items = sources.map(({ url, title }) => createElement("li", {}, createLink(url, title || url)));
    this.#sourcesElement.replaceChildren(...items);
  }
}
