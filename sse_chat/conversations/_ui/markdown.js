// The rendering of a model's Markdown. The parser modules produce a tree of plain objects, and this module builds DOM.
//
// One rule overrides CommonMark: no character of content is lost. Ambiguous syntax is displayed as its source text.

import { patchChildren } from "./dom-patch.js";
import { parseDocument } from "./markdown-blocks.js";

/** @typedef {string | {tag: string, attributes?: Object<string, string>, children: MarkdownNode[]}} MarkdownNode */

/** Displays a growing Markdown text. The container needs `white-space: pre-wrap` to display indentation. */
export class MarkdownView {
  #container;
  #previousText = "";
  #finishedLength = 0; // the source length of the top-level blocks that appended text cannot change
  #lastFinishedElement = null;

  /** @param {Element} container The view owns all children of this element. */
  constructor(container) {
    this.#container = container;
  }

  /** Make the children of the container represent `text`. Finished blocks are neither parsed nor patched again. */
  renderText(text) {
    // V8 compares a slice much faster than it evaluates startsWith.
    if (text.slice(0, this.#previousText.length) !== this.#previousText) {
      this.#finishedLength = 0;
      this.#lastFinishedElement = null;
    }
    this.#previousText = text;
    const { blocks, finishedBlockCount, finishedLength } = parseDocument(text.slice(this.#finishedLength));
    const elements = patchChildren(this.#container, blocks.map(buildElement), this.#lastFinishedElement);
    if (finishedBlockCount > 0) {
      this.#finishedLength += finishedLength;
      this.#lastFinishedElement = elements[finishedBlockCount - 1];
    }
  }
}

/** Return the DOM element for a MarkdownNode. Adjacent strings become one text node. */
function buildElement({ tag, attributes = {}, children }) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  let pendingText = "";
  for (const child of children) {
    if (typeof child === "string") {
      pendingText += child;
      continue;
    }
    if (pendingText) element.append(pendingText);
    pendingText = "";
    element.append(buildElement(child));
  }
  if (pendingText) element.append(pendingText);
  return element;
}
