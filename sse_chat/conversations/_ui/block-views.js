// The views of the blocks of an assistant message. Each has an `element`, and a method `renderBlock(block, context)`.
import { createButton, createElement, setText } from "./dom.js";
import { createFileElement } from "./files.js";
import { MarkdownView } from "./markdown.js";

const HIDDEN_TOOL_OUTPUT = "(Not shown.)"; // the server's placeholder if `show` excludes "tool_result"
const JSON_INDENT = 2;
const LABELS_BY_TOOL_STATE = {
  "input-streaming": "Preparing",
  "input-available": "Running",
  "approval-requested": "Needs approval",
  "output-available": "Done",
  "output-error": "Failed",
  "output-denied": "Denied",
};
// These characters reorder text, so they could disguise the arguments that a user approves.
const BIDI_CONTROL_PATTERN = /\p{Bidi_Control}/gu;

/** Create the view for `block`, which `listBlocks` returned. `onDecision(part, isApproved)` handles an approval. */
export function createBlockView(block, onDecision) {
  switch (block.type) {
    case "text":
      return new TextView();
    case "reasoning":
      return new ReasoningView();
    case "file":
      return { element: createFileElement(block), renderBlock() {} };
    default:
      return new ToolView(block, onDecision);
  }
}

class TextView {
  element = createElement("div", { className: "markdown", dir: "auto" });
  #markdownView = new MarkdownView(this.element);

  renderBlock(block) {
    this.#markdownView.renderText(block.text);
  }
}

class ReasoningView {
  #textElement = createElement("p", { dir: "auto" });
  element = createElement(
    "details",
    { className: "thinking" },
    createElement("summary", {}, "Thinking"),
    this.#textElement,
  );

  renderBlock(block) {
    setText(this.#textElement, block.text.trimStart());
  }
}

class ToolView {
  #part;
  #stateElement = createElement("span", { className: "tool-state" });
  #inputElement = createElement("pre", { className: "tool-input" });
  #outputElement = createElement("pre", { className: "tool-output" });
  #detailsElement;
  #decisionElement;

  constructor(part, onDecision) {
    const nameElement = createElement("code", {}, part.type.slice("tool-".length));
    const summary = createElement("summary", {}, nameElement, " ", this.#stateElement);
    this.#detailsElement = createElement("details", {}, summary, this.#inputElement, this.#outputElement);
    this.#decisionElement = createElement(
      "div",
      { className: "actions" },
      createButton("Approve", () => onDecision(this.#part, true), { className: "primary" }),
      createButton("Deny", () => onDecision(this.#part, false)),
    );
    this.element = createElement("div", { className: "tool" }, this.#detailsElement, this.#decisionElement);
  }

  renderBlock(part, { canAct, isRunning }) {
    this.#part = part;
    const needsDecision = canAct && part.state === "approval-requested";
    if (needsDecision && !this.element.classList.contains("pending")) this.#detailsElement.open = true;
    this.element.classList.toggle("pending", needsDecision);
    this.#decisionElement.hidden = !needsDecision;
    setText(this.#stateElement, getToolLabel(part, canAct, isRunning));
    setText(this.#inputElement, formatValue(part.input).replace(BIDI_CONTROL_PATTERN, escapeCharacter));
    const output = part.errorText ?? part.output;
    setText(this.#outputElement, output === HIDDEN_TOOL_OUTPUT ? "" : formatValue(output));
  }
}

function getToolLabel(part, canAct, isRunning) {
  if (part.state === "approval-responded") return part.approval.approved ? "Approved" : "Denied";
  const isPending = isRunning || (canAct && part.state === "approval-requested");
  return isPending || part.state.startsWith("output-") ? LABELS_BY_TOOL_STATE[part.state] : "Not run";
}

function formatValue(value) {
  return typeof value === "string" ? value : (JSON.stringify(value, null, JSON_INDENT) ?? "");
}

function escapeCharacter(character) {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}
